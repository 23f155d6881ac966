//! Takes secrets out of the NVTX names that ncu records with each launch.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::blocks::Blocks;
use super::fault::Fault;
use super::messages::fields;
use crate::Secrets;
use crate::secrets::BLANK;

/// Half of it is more than any secret.
const WINDOW_BYTES: u64 = 4 << 20;

/// The field numbers that lead from an `NvtxState` to each of its texts.
const TEXTS: [&[u32]; 9] = [
    // A domain's name, its registered strings, and the names of its threads and streams.
    &[1, 2],
    &[1, 3, 2],
    &[1, 4, 2, 2],
    // A pushed range's name, payload and message.
    &[2, 2, 3, 1],
    &[2, 2, 3, 2, 4, 8],
    &[2, 2, 3, 2, 5, 2],
    // The same of a started one.
    &[3, 3, 2],
    &[3, 3, 3, 4, 8],
    &[3, 3, 3, 5, 2],
];

/// Gets a name's place in the file, and its bytes.
type Visit<'a> = &'a mut dyn FnMut(u64, &[u8]) -> io::Result<()>;

/// For a report that is not compressed. After an error it must not be shared.
pub fn redact(report: &Path, secrets: &Secrets) -> io::Result<()> {
    let file = File::options().read(true).write(true).open(report)?;
    let (eraser, mut done) = (secrets.eraser()?, 0);
    let erase = |at: u64, bytes: &[u8]| {
        let mut bytes = bytes.to_vec();
        match eraser.erase(&mut bytes) {
            true => file.write_all_at(&bytes, at),
            false => Ok(()),
        }
    };
    if each_name(&file, u64::MAX, &mut done, &mut { erase }).is_ok() {
        return Ok(());
    }
    // Past a fault, there is no telling a range's name from a kernel's or a metric's.
    let size = file.metadata()?.len();
    for start in (done..size).step_by(WINDOW_BYTES as usize / 2) {
        let mut window = vec![0; WINDOW_BYTES.min(size - start) as usize];
        file.read_exact_at(&mut window, start)?;
        erase(start, &window)?;
    }
    Ok(())
}

/// Copies a report's first `bytes`, which must be whole blocks, with every name blanked. This is for one who
/// cannot know the secrets. After an error, the copy is short and has no name.
pub fn copy_without_names(report: &File, bytes: u64, output: &mut impl Write) -> io::Result<()> {
    let mut copied = 0;
    let mut copy_up_to = |start: u64, blanks: u64| {
        let mut input = report;
        input.seek(io::SeekFrom::Start(copied))?;
        io::copy(&mut input.take(start.saturating_sub(copied)), output)?;
        copied = start + blanks;
        io::copy(&mut io::repeat(BLANK).take(blanks), output).map(drop)
    };
    let blank = &mut |at: u64, name: &[u8]| copy_up_to(at, name.len() as u64);
    each_name(report, bytes, &mut 0, blank).map_err(io::Error::other)?;
    copy_up_to(bytes, 0)
}

/// Visits in the file's order, until the block that ends at `end`. `done` becomes the end of the last whole launch.
fn each_name(file: &File, end: u64, done: &mut u64, visit: Visit) -> Result<(), Fault> {
    let mut blocks = Blocks::open_plain(file)?;
    while blocks.next_block_at() < end
        && let Some((block, _)) = blocks.next_block()?
    {
        for _ in 0..block.sources {
            blocks.next_message()?;
        }
        for (kind, count) in block.results() {
            let lists = kind.lists();
            for _ in 0..count {
                let start = blocks.next_message_at();
                let launch = blocks.next_launch()?;
                let mut found = |name: &[u8]| {
                    let offset = name.as_ptr().addr() - launch.as_ptr().addr();
                    Ok(visit(start + offset as u64, name)?)
                };
                fields(launch, |number, field| match number {
                    _ if number == lists.nvtx => each_text(field, &TEXTS, &mut found),
                    _ if lists.nvtx_names.contains(&number) => found(field),
                    _ => Ok(()),
                })?;
                *done = start + launch.len() as u64;
            }
        }
    }
    Ok(())
}

fn each_text(
    message: &[u8],
    paths: &[&[u32]],
    found: &mut dyn FnMut(&[u8]) -> Result<(), Fault>,
) -> Result<(), Fault> {
    fields(message, |number, field| {
        let below = Vec::from_iter(paths.iter().filter_map(|it| it.strip_prefix(&[number])));
        match below[..] {
            [] => Ok(()),
            [[]] => found(field),
            _ => each_text(field, &below, found),
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_metrics_name_stays_unless_the_report_cannot_be_read() {
        let samples = gpuprof_tools::nsight_root("2025.3").unwrap();
        let sample = samples.join("extras/samples/instructionMix/sobelDouble.ncu-rep");
        let (whole, mut secrets) = (std::fs::read(sample).unwrap(), Secrets::default());
        secrets.add(b"memory");
        let other_version = |text: &[u8]| [b"NVR\0\x02\0\0\0\x08\x63", text].concat();
        for (before, after) in [
            (whole.clone(), whole),
            (other_version(b"a memory"), other_version(b"a ******")),
        ] {
            let report = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&report, before).unwrap();
            redact(report.path(), &secrets).unwrap();
            assert!(std::fs::read(&report).unwrap() == after);
        }
    }
}
