//! What the blocks' headers say of the whole report.

use std::fs::File;

use prost::Message;

use super::blocks::Blocks;
use super::fault::{Fault, Room};
use super::messages::{BlockHeader, Version, each, fields, text};
use crate::Release;

const VERSIONS: u32 = 8;
pub(super) const TOO_MANY_NAMES: &str = "its metrics' names take over 64 MiB";

#[derive(Default)]
pub(super) struct Headers {
    /// A metric gives its name as a place in this list, to which any block may add.
    pub names: Vec<String>,
    /// Whether later names did not fit. Reports that were joined by hand repeat the list, and use only the first.
    pub has_more_names: bool,
    pub driver: Option<String>,
    pub cuda: Option<String>,
    pub release: Option<Release>,
}

impl Headers {
    /// After a fault, it has what came before.
    pub fn read(&mut self, file: &File) -> Result<(), Fault> {
        let mut room = Room::new(64 << 20, TOO_MANY_NAMES);
        let mut blocks = Blocks::open(file)?;
        while let Some((_, header)) = blocks.next_block()? {
            fields(header, |number, field| match number {
                BlockHeader::SESSION => self.add_session(field),
                BlockHeader::STRINGS => each(field, 1, |name| {
                    self.has_more_names |= room.take(name.len()).is_err();
                    self.names
                        .extend((!self.has_more_names).then(|| text(name)));
                    Ok(())
                }),
                _ => Ok(()),
            })?;
        }
        Ok(())
    }

    fn add_session(&mut self, session: &[u8]) -> Result<(), Fault> {
        each(session, VERSIONS, |entry| {
            let Version { of, version } = Version::decode(entry)?;
            let version = Some(text(&version)).filter(|it| !it.is_empty());
            match (&of[..], version) {
                (b"Display Driver Version", Some(version)) => self.driver = Some(version),
                (b"CUDA Version", Some(version)) => self.cuda = Some(version),
                (b"Nsight Compute Target", Some(version)) => {
                    self.release = Release::at_start_of(&version);
                }
                _ => {}
            }
            Ok(())
        })
    }
}
