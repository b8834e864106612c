//! Frames on a socket: two lengths, a message in JSON, and the bytes of the blocks that it names.

use std::io::{BufRead, BufReader, Error, ErrorKind, Read, Result};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use pagewake_vfs::BLOCK_BYTES;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::board::Board;
use crate::process::Socket;
use crate::protocol::{MAX_BLOCKS, VERSION};
use crate::spin::Spin;
use crate::sys;

/// Room for the status of a store with as many databases as it may have.
const MAX_MESSAGE_BYTES: usize = 8 << 20;
const MAX_PAYLOAD_BYTES: usize = MAX_BLOCKS * BLOCK_BYTES;
const BUFFER_BYTES: usize = 64 << 10;
/// The owner starts with these and its [`VERSION`]. That much never changes.
const GREETING: &[u8; 8] = b"pagewake";

pub struct Channel {
    input: BufReader<Socket>,
    frame: Vec<u8>,
    /// Where in `frame` the payload starts.
    payload_at: usize,
    output: Vec<u8>,
}

impl Channel {
    pub fn new(stream: UnixStream) -> Self {
        Self {
            input: BufReader::with_capacity(BUFFER_BYTES, Socket::new(stream)),
            frame: Vec::new(),
            payload_at: 0,
            output: Vec::new(),
        }
    }

    pub(crate) fn is_inherited(&self) -> bool {
        self.input.get_ref().is_inherited()
    }

    pub fn stream(&self) -> Result<&UnixStream> {
        self.input.get_ref().stream()
    }

    pub fn set_timeout(&self, timeout: Option<Duration>) -> Result<()> {
        self.stream()?.set_read_timeout(timeout)?;
        self.stream()?.set_write_timeout(timeout)
    }

    /// The owner's first step. It gives the client a new board.
    pub fn greet(&self) -> Result<Board> {
        let (board, file) = Board::new()?;
        let greeting = [&GREETING[..], &VERSION.to_le_bytes()].concat();
        sys::send(self.stream()?, &greeting, Some(file.as_fd())).map(|()| board)
    }

    /// The client's first step. Another version of the protocol is `Unsupported`.
    pub(crate) fn hear_greeting(&self) -> Result<Board> {
        let mut greeting = [0; GREETING.len() + 2];
        let (count, file) = sys::receive(self.stream()?, &mut greeting)?;
        let version = u16::from_le_bytes([greeting[8], greeting[9]]);
        if count < greeting.len() || !greeting.starts_with(GREETING) {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        if version != VERSION {
            let message = format!("it speaks protocol {version}, and this process {VERSION}");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Board::map(&file.ok_or_else(|| Error::from_raw_os_error(libc::EMFILE))?)
    }

    pub fn send(&mut self, message: &impl Serialize, payload: &[u8]) -> Result<()> {
        write_frame(&mut self.output, message, payload)?;
        sys::send(self.stream()?, &self.output, None)
    }

    /// Stays awake for a moment, for a frame that may come at once.
    pub fn expect_soon(&self, spin: &mut Spin) {
        if let Ok(stream) = self.stream() {
            spin.until(|| !self.input.buffer().is_empty() || sys::is_readable(stream));
        }
    }

    /// Waits for the start of a frame. False means that the timeout has passed.
    pub fn wait(&mut self) -> Result<bool> {
        loop {
            return match self.input.fill_buf().map_err(|error| error.kind()) {
                Ok(_) => Ok(true),
                Err(ErrorKind::Interrupted) => continue,
                Err(ErrorKind::WouldBlock) => Ok(false),
                Err(kind) => Err(kind.into()),
            };
        }
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        let (message, payload_at) = read_frame(&mut self.input, &mut self.frame)?;
        self.payload_at = payload_at;
        Ok(message)
    }

    /// As [`Self::receive`], but it waits for the rest of a frame however long that takes.
    pub fn receive_patiently<T: DeserializeOwned>(&mut self) -> Result<T> {
        let (message, payload_at) = read_frame(Patient(&mut self.input), &mut self.frame)?;
        self.payload_at = payload_at;
        Ok(message)
    }

    /// The bytes that came with the last message.
    pub fn payload(&self) -> &[u8] {
        self.frame.get(self.payload_at..).unwrap_or_default()
    }
}

struct Patient<R>(R);

impl<R: Read> Read for Patient<R> {
    fn read(&mut self, buffer: &mut [u8]) -> Result<usize> {
        self.0.read(buffer).map_err(|error| match error.kind() {
            ErrorKind::WouldBlock => ErrorKind::Interrupted.into(),
            _ => error,
        })
    }
}

/// Replaces `frame` with one for `message`.
pub fn write_frame(frame: &mut Vec<u8>, message: &impl Serialize, payload: &[u8]) -> Result<()> {
    frame.clear();
    frame.resize(8, 0);
    serde_json::to_writer(&mut *frame, message)?;
    let lengths = check_lengths([frame.len() - 8, payload.len()])?;
    frame[..8].copy_from_slice(
        lengths
            .map(|length| (length as u32).to_le_bytes())
            .as_flattened(),
    );
    frame.extend_from_slice(payload);
    Ok(())
}

/// Reads a frame into `frame`. Returns its message, and where its payload starts.
pub fn read_frame<T: DeserializeOwned>(
    mut input: impl Read,
    frame: &mut Vec<u8>,
) -> Result<(T, usize)> {
    let mut lengths = [[0; 4]; 2];
    input.read_exact(lengths.as_flattened_mut())?;
    let lengths = lengths.map(|length| u32::from_le_bytes(length) as usize);
    let [message_bytes, payload_bytes] = check_lengths(lengths)?;
    frame.resize(message_bytes + payload_bytes, 0);
    input.read_exact(frame)?;
    // The parser's own error would quote the message, which may hold a secret.
    let message = serde_json::from_slice(&frame[..message_bytes]);
    Ok((message.map_err(|_| ErrorKind::InvalidData)?, message_bytes))
}

fn check_lengths(lengths @ [message_bytes, payload_bytes]: [usize; 2]) -> Result<[usize; 2]> {
    match message_bytes <= MAX_MESSAGE_BYTES && payload_bytes <= MAX_PAYLOAD_BYTES {
        true => Ok(lengths),
        false => Err(Error::new(ErrorKind::InvalidData, "a message is too long")),
    }
}
