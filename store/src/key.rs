//! The user's key, and where it comes from.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::str::FromStr;

use pagewake_recoverylog::Cipher;

use crate::error::{Error, Result};

const VARIABLE: &str = "PAGEWAKE_KEY";
const MAX_FILE_BYTES: usize = 1024;

/// The key of an encrypted store: 32 random bytes, written as 64 hexadecimal digits.
#[derive(Clone, derive_more::Debug)]
#[debug("Key(..)")]
pub struct Key(pub(crate) [u8; 32]);

impl Key {
    /// A new random key.
    pub fn generate() -> Self {
        Self(Cipher::generate_key())
    }

    /// Reads a key file. White space around the key, and a byte order mark, are ignored.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let (path, mut text) = (path.as_ref(), Vec::new());
        let read = |file: File| file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut text);
        if let Err(cause) = File::open(path).and_then(read) {
            let name = path.file_name().unwrap_or_default();
            let message = match decode(name.as_encoded_bytes()) {
                Some(_) => format!(
                    "a key was given in place of a key file's name: save it in a file, or set {VARIABLE}"
                ),
                None => format!("cannot read the key file {}: {cause}", path.display()),
            };
            return Err(Error::config(message).caused_by(cause));
        }
        Self::parse(&text, &format!("the key file {}", path.display()))
    }

    /// The text to save in a key file.
    pub fn reveal(&self) -> String {
        self.0.iter().map(|byte| format!("{byte:02x}")).collect()
    }

    pub(crate) fn parse(text: &[u8], source: &str) -> Result<Self> {
        decode(text).map(Self).ok_or_else(|| {
            Error::config(format!(
                "{source} does not hold a key: a key is 64 hexadecimal digits, as `pagewake keygen` prints them"
            ))
        })
    }
}

impl FromStr for Key {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse(text.as_bytes(), "the text")
    }
}

fn decode(text: &[u8]) -> Option<[u8; 32]> {
    let text: Vec<u8> = match text {
        _ if text.len() > MAX_FILE_BYTES => return None,
        [0xef, 0xbb, 0xbf, rest @ ..] => rest.into(),
        // UTF-16, which Windows PowerShell's `>` writes.
        [0xff, 0xfe, rest @ ..] | [0xfe, 0xff, rest @ ..] => {
            rest.iter().copied().filter(|byte| *byte != 0).collect()
        }
        _ => text.into(),
    };
    let (pairs, []) = text.trim_ascii().as_chunks() else {
        return None;
    };
    let digit = |byte: u8| char::from(byte).to_digit(16);
    let byte = |&[high, low]: &[u8; 2]| Some((digit(high)? << 4 | digit(low)?) as u8);
    let bytes: Option<Vec<u8>> = pairs.iter().map(byte).collect();
    bytes?.try_into().ok()
}

/// What a builder was told about the key.
#[derive(Clone)]
pub enum KeyChoice {
    Unset,
    Unencrypted,
    /// A key file is read once, since it may be a pipe. Its error waits for the opening.
    Given(Result<Key>),
}

impl KeyChoice {
    pub fn resolve(&self) -> Result<Option<Key>> {
        match self {
            // An empty value is an error: a secret that failed to arrive must not turn encryption off.
            Self::Unset => (std::env::var_os(VARIABLE))
                .map(|text| Key::parse(text.as_encoded_bytes(), VARIABLE))
                .transpose(),
            Self::Unencrypted => Ok(None),
            Self::Given(key) => key.clone().map(Some),
        }
    }

    /// A copy of a store has the original's key, unless it was told otherwise.
    pub fn default_to(&mut self, original: &Self) {
        if matches!(self, Self::Unset) {
            *self = original.clone();
        }
    }
}
