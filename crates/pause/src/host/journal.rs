//! Hold records on disk, one file each.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use gpuprof_diagnosis::{Code, Finding};

use crate::files;
use crate::record::{self, Record};

/// A process that keeps a record's lock for longer is taken to be stuck.
const LOCK_LIMIT: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub struct Journal {
    dir: PathBuf,
}

impl Journal {
    pub fn new(dir: PathBuf) -> Self {
        Self { dir }
    }

    /// Returns once the record would survive a power cut.
    pub fn write(&self, record: &Record) -> io::Result<()> {
        self.write_as(&record.id, record)
    }

    pub(super) fn write_as(&self, name: &str, record: &Record) -> io::Result<()> {
        fs::create_dir_all(&self.dir)?;
        files::replace(&self.path(name), 0o666, &serde_json::to_vec_pretty(record)?)
    }

    /// Needs no free space.
    pub fn remove(&self, name: &str) -> io::Result<()> {
        files::remove(&self.untouched(name))?;
        files::remove(&self.path(name))
    }

    /// An empty file says that a hold's restore has yet to begin. So the restore waits for no disk, and
    /// needs no free space.
    pub fn set_untouched(&self, name: &str, is_untouched: bool) -> io::Result<()> {
        match is_untouched {
            true => fs::write(self.untouched(name), ""),
            false => files::remove(&self.untouched(name)),
        }
    }

    pub fn is_untouched(&self, name: &str) -> bool {
        self.untouched(name).exists()
    }

    fn untouched(&self, name: &str) -> PathBuf {
        self.dir.join(format!("{name}.untouched"))
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.path(name).exists()
    }

    /// Keeps others from acting on the same record. None if it is gone. Needs no free space.
    pub(super) fn lock(&self, name: &str) -> io::Result<Option<File>> {
        let file = match File::open(self.path(name)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            file => file?,
        };
        let limit = Instant::now() + LOCK_LIMIT;
        while matches!(file.try_lock(), Err(TryLockError::WouldBlock)) && Instant::now() < limit {
            std::thread::sleep(Duration::from_millis(20));
        }
        Ok((file.metadata()?.nlink() > 0).then_some(file))
    }

    /// The records' names, in order.
    pub(super) fn names(&self) -> io::Result<Vec<String>> {
        let mut names = Vec::new();
        let entries = match fs::read_dir(&self.dir) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(names),
            entries => entries?,
        };
        for entry in entries {
            let file = entry?.file_name();
            names.extend(file.to_string_lossy().strip_suffix(".json").map(Into::into));
        }
        names.sort();
        Ok(names)
    }

    /// Every record. One that cannot be read is a finding, and stays where it is.
    pub fn read(&self) -> io::Result<Vec<Result<Record, Finding>>> {
        let unreadable = |why| Finding::from(Code::RECORD_UNREADABLE).with_evidence(why);
        let read = |name: &String| self.get(name).map_err(unreadable);
        Ok(self.names()?.iter().map(read).collect())
    }

    pub(super) fn get(&self, name: &str) -> Result<Record, String> {
        let path = self.path(name);
        let json = fs::read(&path).map_err(|error| error.to_string());
        let record = json.and_then(|json| record::parse(&json));
        record.map_err(|why| format!("{}: {why}", path.display()))
    }

    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.dir.join(format!("{name}.json"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::Change;

    const FORMAT_1: &str = include_str!("../../tests/hold-format-1.json");

    fn journal_with(files: &[(&str, &str)]) -> (tempfile::TempDir, Journal) {
        let dir = tempfile::tempdir().unwrap();
        for (name, text) in files {
            fs::write(dir.path().join(name), text).unwrap();
        }
        let journal = Journal::new(dir.path().into());
        (dir, journal)
    }

    #[test]
    fn a_format_1_record_is_read_rewritten_and_removed() {
        let (_dir, journal) = journal_with(&[("3fa2c1d09b7e.json", FORMAT_1)]);
        let mut record = journal.read().unwrap().remove(0).unwrap();
        assert_eq!(record.length().as_secs(), 670);
        assert_eq!(
            record.pauses[1].change,
            Change::SystemdUnit {
                unit: "nvidia-dcgm-exporter.service".into()
            }
        );

        record.runs.insert("another".into());
        journal.write(&record).unwrap();
        assert_eq!(journal.read().unwrap(), [Ok(record.clone())]);
        journal.remove(&record.id).unwrap();
        journal.remove(&record.id).unwrap();
        assert_eq!(journal.read().unwrap(), []);
    }

    #[test]
    fn corrupt_and_newer_records_are_reported_and_kept() {
        let (dir, journal) = journal_with(&[
            ("a.json", &FORMAT_1[..80]),
            ("b.json", r#"{"format": 2}"#),
            ("draft", "{"),
        ]);
        let evidence: Vec<_> = journal
            .read()
            .unwrap()
            .into_iter()
            .map(|r| r.unwrap_err().evidence)
            .collect();
        assert_eq!(evidence.len(), 2);
        assert!(
            evidence[0].contains("a.json: it is corrupt"),
            "{evidence:?}"
        );
        assert!(
            evidence[1].contains("b.json: it has format 2"),
            "{evidence:?}"
        );
        assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 3);
    }
}
