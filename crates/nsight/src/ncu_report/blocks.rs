//! The framing of a report.
//!
//! After four magic bytes come a file header and then blocks, each with a header and a payload of
//! messages. Every header and message is a protocol buffer behind its 32-bit length.

use std::fs::File;
use std::io::Read;

use prost::Message;

use super::fault::Fault;
use super::input::{Input, is_compressed};
use super::messages::{BlockHeader, FileHeader};

const MAGIC: [u8; 4] = *b"NVR\0";
/// Every release from 2019 to 2026 writes this.
const VERSION: u32 = 7;
const MOST_HEADER_BYTES: u32 = 16 << 20;
const MOST_MESSAGE_BYTES: u32 = 256 << 20;
const MOST_BLOCKS: u32 = 4 << 20;
/// A buffer grows by no more than this ahead of the bytes that are really there.
const STEP: usize = 1 << 20;

/// Whether a file that starts with these bytes may be a report.
pub fn is_report(start: &[u8]) -> bool {
    start.starts_with(&MAGIC) || is_compressed(start)
}

/// The length of a plain report's whole blocks, which make a valid report even if the file was cut short.
///
/// `None` if they hold no result, or if the file is anything but blocks that end at a cut or with it.
pub fn intact_length(report: &File) -> Option<u64> {
    let mut blocks = Blocks::open_plain(report).ok()?;
    let (mut intact, mut has_results) = (None, false);
    let mut walk = || {
        while let Some((block, _)) = blocks.next_block()? {
            has_results |= block.results().iter().any(|(_, count)| *count > 0);
            blocks.skip_payload()?;
            intact = has_results.then_some(blocks.at);
        }
        Ok(())
    };
    matches!(walk(), Ok(()) | Err(Fault::Cut)).then_some(intact?)
}

pub(super) struct Blocks<'a> {
    input: Input<'a>,
    at: u64,
    payload_end: u64,
    blocks: u32,
    buffer: Vec<u8>,
}

impl<'a> Blocks<'a> {
    pub fn open(file: &'a File) -> Result<Self, Fault> {
        Self::start(Input::new(file)?)
    }

    /// Its positions are then those in the file.
    pub fn open_plain(file: &'a File) -> Result<Self, Fault> {
        match Input::new(file)? {
            Input::Compressed(_) => Err(Fault::Foreign),
            plain => Self::start(plain),
        }
    }

    fn start(input: Input<'a>) -> Result<Self, Fault> {
        let mut blocks = Self {
            input,
            at: 0,
            payload_end: 0,
            blocks: 0,
            buffer: Vec::new(),
        };
        if blocks.word()? != Some(MAGIC) {
            return Err(Fault::Foreign);
        }
        match FileHeader::decode(blocks.header()?.ok_or(Fault::Cut)?)?.version {
            VERSION => Ok(blocks),
            other => Err(Fault::Version(other)),
        }
    }

    /// The next block's header, decoded and as it is. What is left of the last payload is skipped.
    pub fn next_block(&mut self) -> Result<Option<(BlockHeader, &[u8])>, Fault> {
        self.skip_payload()?;
        self.blocks += 1;
        if self.blocks > MOST_BLOCKS {
            return Err(Fault::TooLarge("it has over 4 million blocks"));
        }
        let Some(bytes) = self.header()? else {
            return Ok(None);
        };
        let (header, length) = (BlockHeader::decode(bytes)?, bytes.len());
        self.payload_end = self.at + u64::from(header.payload_bytes);
        Ok(Some((header, &self.buffer[..length])))
    }

    /// The payload's next message. One that is too long to hold is skipped, and gives `None`.
    pub fn next_message(&mut self) -> Result<Option<&[u8]>, Fault> {
        let overrun = || Fault::damaged("a block's contents are longer than the block");
        let room = (self.payload_end.checked_sub(self.at + 4)).ok_or_else(overrun)?;
        let length = u32::from_le_bytes(self.word()?.ok_or(Fault::Cut)?);
        if u64::from(length) > room {
            return Err(overrun());
        }
        if length > MOST_MESSAGE_BYTES {
            return self.skip(length.into()).map(|()| None);
        }
        self.bytes(length as usize).map(Some)
    }

    pub fn next_launch(&mut self) -> Result<&[u8], Fault> {
        (self.next_message()?).ok_or(Fault::TooLarge("one launch takes over 256 MiB"))
    }

    pub fn next_block_at(&self) -> u64 {
        self.at.max(self.payload_end)
    }

    /// Where the next message's bytes begin, behind its length.
    pub fn next_message_at(&self) -> u64 {
        self.at + 4
    }

    fn skip_payload(&mut self) -> Result<(), Fault> {
        self.skip(self.payload_end.saturating_sub(self.at))
    }

    fn skip(&mut self, bytes: u64) -> Result<(), Fault> {
        self.at += bytes;
        Ok(self.input.skip(bytes)?)
    }

    fn header(&mut self) -> Result<Option<&[u8]>, Fault> {
        match self.word()?.map(u32::from_le_bytes) {
            None => Ok(None),
            Some(length @ 1..=MOST_HEADER_BYTES) => self.bytes(length as usize).map(Some),
            Some(length) => Err(Fault::Damaged(format!(
                "the header at byte {} claims a length of {length}",
                self.at - 4
            ))),
        }
    }

    /// Four bytes, or `None` at the file's end.
    fn word(&mut self) -> Result<Option<[u8; 4]>, Fault> {
        let mut word = [0; 4];
        let length = self.input.read(&mut word)?;
        if length == 0 {
            return Ok(None);
        }
        self.input.read_exact(&mut word[length..])?;
        self.at += 4;
        Ok(Some(word))
    }

    fn bytes(&mut self, length: usize) -> Result<&[u8], Fault> {
        for start in (0..length).step_by(STEP) {
            let end = length.min(start + STEP);
            self.buffer.resize(end.max(self.buffer.len()), 0);
            self.input.read_exact(&mut self.buffer[start..end])?;
        }
        self.at += length as u64;
        Ok(&self.buffer[..length])
    }
}
