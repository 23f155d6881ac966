//! The user's command.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use gpuprof_diagnosis::Finding;
use gpuprof_injection::devices::Devices;
use gpuprof_injection::{libcuda, observe};
use gpuprof_nsight::Ncu;
use gpuprof_nsight::crash::Launch;
use gpuprof_pause::host::RUN_VARIABLE;
use rustix::fs::{Access, access};
use rustix::process::{Signal, set_parent_process_death_signal};

use super::flags::NcuFlags;
use super::late::Late;
use super::running::Running;
use super::say::say;
use super::script;
use super::watchdog::OURSELVES;

/// The exit codes that a shell uses.
const NOT_RUNNABLE: u8 = 126;
const NOT_FOUND: u8 = 127;

pub struct UserCommand {
    path: PathBuf,
    /// If it is ncu itself.
    ncu_flags: Option<NcuFlags>,
    arguments: Vec<OsString>,
    /// The variables that keep it to some GPUs.
    gpus: Vec<(&'static str, String)>,
}

impl UserCommand {
    /// Looks it up now, so that a mistyped name pauses nothing. Says why it fails, and returns the exit code.
    pub fn find((name, arguments): (&OsString, &[OsString])) -> Result<Self, u8> {
        let missing = |code, why| {
            say(&format!("{}: {why}", name.display()));
            code
        };
        let path = locate(name).ok_or_else(|| {
            missing(
                NOT_FOUND,
                "not found. sudo has a PATH of its own, so give the whole path",
            )
        })?;
        if !is_runnable(&path) {
            return Err(missing(NOT_RUNNABLE, "not an executable file"));
        }
        // NVIDIA's wrappers neither pass signals on nor show a crash.
        let ncu = Ncu::behind(&path);
        Ok(Self {
            ncu_flags: (ncu.is_some()).then(|| NcuFlags::read(arguments, has_config_file())),
            path: ncu.map_or(path, |ncu| ncu.path().to_owned()),
            arguments: arguments.to_vec(),
            gpus: Vec::new(),
        })
    }

    pub fn show_only(&mut self, uuids: &[String]) {
        if !uuids.is_empty() {
            self.gpus = Devices::list(Path::new(OURSELVES), None).narrowed_to(uuids);
        }
    }

    /// nsys takes the counters only for GPU metrics, which a file of flags could also ask for.
    pub fn needs_counters(&self) -> bool {
        !self.path.ends_with("nsys") || self.has(&["--gpu-metrics", "--command-file"])
    }

    /// Fails only if the command is sure to profile nothing. ncu looks for libcuda before its program
    /// begins, and nsys before it takes GPU metrics, so no start script can mend that.
    pub fn check_libcuda(&self) -> Result<(), Finding> {
        // With these, the process that is profiled can have another environment than ours.
        let elsewhere = self.has(&[
            "--target-processes-f",
            "--mode",
            "--mps",
            "--config-file-",
            "@",
        ]);
        if elsewhere || !(self.ncu_flags.is_some() || self.path.ends_with("nsys")) {
            return Ok(());
        }
        // Any argument may be the program, which can have a search path of its own.
        let programs: Vec<_> = self
            .arguments
            .iter()
            .flat_map(|word| observe(word))
            .collect();
        let mut executables = vec![self.path.as_path()];
        executables.extend(programs.iter().map(|it| it.executable.as_path()));
        libcuda::check(&executables, std::env::var_os("LD_LIBRARY_PATH").as_deref())
    }

    pub fn check_metrics(&self) -> Result<(), Finding> {
        let Some((flags, ncu)) = self.ncu_flags.as_ref().zip(Ncu::behind(&self.path)) else {
            return Ok(());
        };
        let checked = ncu.check_metrics(&flags.metrics(), &std::env::temp_dir());
        checked.map_err(|error| error.cause("ncu"))
    }

    fn has(&self, prefixes: &[&str]) -> bool {
        let mut words = self.arguments.iter().map(|word| word.as_encoded_bytes());
        words.any(|word| prefixes.iter().any(|it| word.starts_with(it.as_bytes())))
    }

    pub fn ncu_flags(&self) -> Option<&NcuFlags> {
        self.ncu_flags.as_ref()
    }

    /// Whether all its use of the counters comes after ncu's lock.
    pub fn waits_at_the_lock(&self) -> bool {
        match &self.ncu_flags {
            Some(flags) => !flags.attaches(),
            None => script::runs_only_ncu(&self.path, &self.arguments),
        }
    }

    pub fn spawn(&self, run: &str) -> Result<Running, u8> {
        self.launch(self.command(&[]), run)
    }

    /// Starts it so that it is told to end if we die. Outside a hold there is no watchdog to end it.
    #[allow(unsafe_code)]
    pub fn spawn_tied(&self, run: &str, late: Option<&Late>) -> Result<Running, u8> {
        let mut command = self.command(&late.map(Late::ncu_flags).unwrap_or_default());
        command.envs(late.and_then(Late::variable));
        // SAFETY: the closure makes one system call, and neither allocates nor takes a lock.
        unsafe {
            command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::TERM))?));
        }
        self.launch(command, run)
    }

    fn launch(&self, mut command: Command, run: &str) -> Result<Running, u8> {
        command.env(RUN_VARIABLE, run);
        let launch = if self.ncu_flags.is_some() {
            Launch::ncu
        } else {
            Launch::once
        };
        let launched = launch(command).map_err(|error| self.failed(&error))?;
        Ok(Running::new(launched))
    }

    /// Replaces this process with the command. Returns only if that fails, with the exit code.
    pub fn replace_us(&self) -> u8 {
        self.failed(&self.command(&[]).exec())
    }

    fn command(&self, first_flags: &[OsString]) -> Command {
        let mut command = Command::new(&self.path);
        command.args(first_flags).args(&self.arguments);
        command.envs(self.gpus.iter().cloned());
        command
    }

    fn failed(&self, error: &io::Error) -> u8 {
        say(&format!("cannot run {}: {error}", self.path.display()));
        NOT_RUNNABLE
    }
}

/// Whether ncu finds flags of the user's in one of its two usual places.
fn has_config_file() -> bool {
    let home = std::env::home_dir().unwrap_or_default();
    [PathBuf::new(), home.join(".config/NVIDIA Corporation")]
        .iter()
        .any(|folder| folder.join("config.ncu-cfg").exists())
}

fn locate(name: &OsStr) -> Option<PathBuf> {
    if name.as_encoded_bytes().contains(&b'/') {
        return Some(PathBuf::from(name)).filter(|path| path.exists());
    }
    let path = std::env::var_os("PATH").unwrap_or_default();
    let mut candidates =
        std::env::split_paths(&path).map(|dir| Path::new(".").join(dir).join(name));
    // sudo's PATH seldom has the CUDA toolkit.
    let installed = || Some(Ncu::find(None).ok()?.path().to_owned());
    (candidates.find(|path| is_runnable(path))).or_else(|| (name == "ncu").then(installed)?)
}

fn is_runnable(path: &Path) -> bool {
    path.is_file() && access(path, Access::EXEC_OK).is_ok()
}
