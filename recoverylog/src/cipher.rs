//! Authenticated encryption with XChaCha20-Poly1305.

use chacha20poly1305::{AeadInOut, KeyInit, Tag, XChaCha20Poly1305, XNonce};

const NONCE_BYTES: usize = 24;
const TAG_BYTES: usize = 16;

/// Encrypts with one key.
pub struct Cipher(XChaCha20Poly1305);

impl Cipher {
    /// What [`Self::encrypt`] adds: the nonce, and then the tag.
    pub const OVERHEAD_BYTES: usize = NONCE_BYTES + TAG_BYTES;

    pub fn generate_key() -> [u8; 32] {
        let mut key = [0; 32];
        getrandom::fill(&mut key).expect("the system has a source of randomness");
        key
    }

    pub fn new(key: &[u8; 32]) -> Self {
        Self(XChaCha20Poly1305::new(key.into()))
    }

    /// Encrypts `bytes[start..]` in place. `place` says where the bytes belong, and they decrypt
    /// only there.
    pub fn encrypt(&self, place: &[u8], bytes: &mut Vec<u8>, start: usize) {
        let mut nonce = XNonce::default();
        getrandom::fill(&mut nonce).expect("the system has a source of randomness");
        let tag = (self.0).encrypt_inout_detached(&nonce, place, (&mut bytes[start..]).into());
        bytes.extend_from_slice(&nonce);
        bytes.extend_from_slice(&tag.expect("nothing stored comes near the cipher's limit"));
    }

    /// `None` if the bytes have been changed, belong elsewhere, or have another key.
    pub fn decrypt(&self, place: &[u8], encrypted: &[u8]) -> Option<Vec<u8>> {
        let (rest, tag) = encrypted.split_last_chunk::<TAG_BYTES>()?;
        let (text, nonce) = rest.split_last_chunk::<NONCE_BYTES>()?;
        let (mut plain, tag): (_, &Tag) = (text.to_vec(), tag.into());
        let opened =
            (self.0).decrypt_inout_detached(nonce.into(), place, (&mut plain[..]).into(), tag);
        opened.ok().map(|()| plain)
    }
}
