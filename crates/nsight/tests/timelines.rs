//! Three real releases of nsys record real programs. With no GPU, no timeline has a kernel.
#![cfg(test)]

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use gpuprof_nsight::{Error, Nsys, is_timeline};
use gpuprof_timeline::Error::NoKernels;
use serde_json::{Value, from_value, json};
use tempfile::{TempDir, tempdir};

const RELEASES: [&str; 3] = ["2024.3", "2025.3", "2026.1"];

/// Marks one step, and then sleeps for as many seconds as its argument says.
const ONE_STEP: &str = r#"
#include <nvtx3/nvToolsExt.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>
int main(int argc, char **argv) {
    signal(SIGTERM, SIG_IGN);
    nvtxRangePushA("train step");
    usleep(200000);
    nvtxRangePop();
    sleep(atoi(argv[1]));
    return 3;
}"#;

fn nsys(release: &str) -> Nsys {
    Nsys::find(Some(&gpuprof_tools::nsight_root(release).unwrap())).unwrap()
}

struct Recording {
    dir: TempDir,
    report: PathBuf,
    output: Output,
}

fn record(nsys: &Nsys, options: Value, capture: Value, program: &[&str]) -> Recording {
    let dir = tempdir().unwrap();
    let report = dir.path().join("100%p.nsys-rep");
    let program: Vec<OsString> = program.iter().map(Into::into).collect();
    let (options, capture) = (from_value(options).unwrap(), from_value(capture).unwrap());
    let command = nsys.profile(&options, &capture, &report, dir.path(), &program);
    let output = command.unwrap().env_remove("HOME").output().unwrap();
    Recording {
        dir,
        report,
        output,
    }
}

impl Recording {
    fn assert_sound_but_empty(&self, nsys: &Nsys) {
        let result = nsys.summarise(&self.report, self.dir.path());
        assert!(
            matches!(result, Err(Error::Timeline(NoKernels(_)))),
            "{result:?} after {:?}",
            self.output
        );
    }
}

fn rehearse(nsys: &Nsys, options: Value) -> Result<(), Error> {
    let tmp = tempdir().unwrap();
    let result = nsys.rehearse(
        &from_value(options).unwrap(),
        &Default::default(),
        tmp.path(),
    );
    assert_eq!(fs::read_dir(&tmp).unwrap().count(), 0);
    result
}

#[test]
fn arguments_reach_the_program_and_an_exit_of_0_is_not_taken_for_kernels() {
    let words = ["", "a b", "--", "-o", "%p", "$HOME'\"\\", "a\nb", "*", "é"];
    let expected = words.map(|word| format!("[{word}]")).concat();
    for nsys in RELEASES.map(nsys) {
        let program = [&["printf", "[%s]"], &words[..]].concat();
        let run = record(&nsys, json!({}), json!({}), &program);
        let printed = String::from_utf8_lossy(&run.output.stdout);
        assert!(
            run.output.status.success() && printed.contains(&expected),
            "{printed}"
        );
        run.assert_sound_but_empty(&nsys);

        let bytes = fs::read(&run.report).unwrap();
        assert!(is_timeline(&bytes));
        for length in [0, bytes.len() / 2, bytes.len() - 1] {
            fs::write(&run.report, &bytes[..length]).unwrap();
            let result = nsys.summarise(&run.report, run.dir.path());
            assert!(matches!(result, Err(Error::Damaged { .. })), "{result:?}");
        }
    }
}

#[test]
fn a_report_from_a_later_release_names_it() {
    let run = record(&nsys("2026.1"), json!({}), json!({}), &["true"]);
    let refusal = || {
        let read = nsys("2025.3").read(&run.report, run.dir.path());
        read.unwrap_err().to_string()
    };
    let error = refusal();
    assert!(error.contains("install 2026.1.0 or later"), "{error}");

    let banner = "NVIDIA Tegra Profiler Report 2027@2@1@425-272138342291v0.\n";
    fs::write(&run.report, format!("{banner}in a layout of its own")).unwrap();
    let error = refusal();
    assert!(error.contains("install 2027.2.1 or later"), "{error}");
}

#[test]
fn a_range_or_a_duration_ends_even_a_program_that_ignores_sigterm() {
    let dir = tempdir().unwrap();
    let (source, program) = (dir.path().join("step.c"), dir.path().join("step"));
    fs::write(&source, ONE_STEP).unwrap();
    let headers = nsys("2025.3").path().with_file_name("nvtx/include");
    let mut cc = Command::new("cc");
    cc.arg("-I")
        .arg(headers)
        .arg(source)
        .arg("-o")
        .arg(&program);
    assert!(cc.arg("-ldl").status().unwrap().success());

    let ended = Nsys::ENDED_THE_PROGRAM;
    for nsys in RELEASES.map(nsys) {
        for (options, capture, sleep, code) in [
            (json!({}), json!({"nvtxRange": "train step"}), "120", ended),
            (
                json!({}),
                json!({"nvtxRange": "train step", "then": "Continue"}),
                "2",
                3,
            ),
            (
                json!({"delaySeconds": 1, "durationSeconds": 1}),
                json!({}),
                "120",
                ended,
            ),
        ] {
            let case = format!("{nsys:?} {options} {capture}");
            let run = record(&nsys, options, capture, &[program.to_str().unwrap(), sleep]);
            assert_eq!(
                run.output.status.code(),
                Some(code),
                "{case}: {:?}",
                run.output
            );
            run.assert_sound_but_empty(&nsys);
        }
    }
}

#[test]
fn every_release_takes_the_other_options_and_refuses_a_bad_one_in_its_own_words() {
    for nsys in RELEASES.map(nsys) {
        let options = json!({
            "trace": ["cublas"], "cudaGraphs": "Whole", "gpuMetrics": true,
            "extraArgs": ["--cuda-memory-usage", "true", "--sample=none", "--gpu-metrics-frequency=100"],
        });
        rehearse(&nsys, options).unwrap();
        let error = rehearse(&nsys, json!({"trace": ["cudda"]})).unwrap_err();
        assert!(
            matches!(&error, Error::Refused { output: why, .. } if why.contains("cudda")),
            "{error}"
        );

        let by_api = record(&nsys, json!({}), json!({"start": "ProfilerApi"}), &["true"]);
        assert!(
            by_api.output.status.success() && !by_api.report.exists(),
            "{:?}",
            by_api.output
        );

        // It gets as far as looking for a GPU.
        let sampled = record(&nsys, json!({"gpuMetrics": true}), json!({}), &["true"]).output;
        let said = String::from_utf8([sampled.stdout, sampled.stderr].concat()).unwrap();
        let no_gpu = [
            "None of the installed GPUs",
            "CUDA devices couldn't be identified",
        ];
        assert!(no_gpu.iter().any(|words| said.contains(words)), "{said}");
    }
}

/// Each library that a file links is in its folder or in every image, and none needs a glibc after 2.28.
fn assert_needs_no_more_than_old_glibc(folder: &Path) {
    let files = fs::read_dir(folder).unwrap().map(|it| it.unwrap().path());
    let mut readelf = Command::new("readelf");
    readelf.args(["--dynamic", "--version-info"]).args(files);
    let listing = String::from_utf8(readelf.output().unwrap().stdout).unwrap();
    let found = |pattern: &str| {
        let pattern = regex::Regex::new(pattern).unwrap();
        Vec::from_iter(pattern.captures_iter(&listing).map(|it| it[1].to_owned()))
    };
    let minors = found(r"Name: GLIBC_2\.(\d+)").into_iter();
    let newest = minors.map(|it| it.parse::<u32>().unwrap()).max().unwrap();
    assert!(newest <= 28, "it needs glibc 2.{newest}");
    let of_image = regex::Regex::new(r"^(ld-|lib(c|dl|gcc_s|m|pthread|rt|util)\.)").unwrap();
    for name in found(r"Shared library: \[(.*)\]") {
        assert_ne!(
            folder.join(&name).exists(),
            of_image.is_match(&name),
            "{name}"
        );
    }
}

#[test]
fn a_copy_works_alone_and_a_recording_that_was_left_behind_becomes_a_report() {
    let dir = tempdir().unwrap();
    nsys("2025.3").copy_to(dir.path()).unwrap();
    let copy = Nsys::find(Some(dir.path())).unwrap();
    assert_eq!(copy.release().unwrap().to_string(), "2025.3.1");
    // Its first start fails, and puts the real one back.
    let real = copy.path().with_extension("real");
    fs::rename(copy.path(), &real).unwrap();
    let script = r#"printf '#!/bin/sh\nmv "$0.real" "$0"; exit 1' >"$0"; chmod +x "$0""#;
    let mut write = Command::new("sh");
    assert!(
        write
            .args(["-c", script])
            .arg(copy.path())
            .status()
            .unwrap()
            .success()
    );
    rehearse(&copy, json!({})).unwrap();
    assert!(!real.exists());
    let host = dir.path().join("linux-desktop-glibc_2_11_3-x64");
    assert_needs_no_more_than_old_glibc(&host);

    let aside = dir.path().join("aside");
    fs::rename(host.join("libAnalysis.so"), &aside).unwrap();
    let error = rehearse(&copy, json!({})).unwrap_err();
    assert!(
        matches!(&error, Error::NoImporter(why) if why.contains("libAnalysis")),
        "{error}"
    );

    let run = record(&copy, json!({}), json!({}), &["true"]);
    assert!(run.output.status.success() && !run.report.exists());
    fs::rename(aside, host.join("libAnalysis.so")).unwrap();
    copy.salvage(&run.report, run.dir.path()).unwrap();
    run.assert_sound_but_empty(&copy);
}

#[test]
fn the_newest_standalone_install_is_found_by_its_prefix_or_wrapper() {
    let prefix = tempdir().unwrap();
    for release in RELEASES {
        let host = gpuprof_tools::nsight_root(release).unwrap().join("host");
        let root = prefix.path().join(format!("NsightSystems-cli-{release}.1"));
        std::os::unix::fs::symlink(host, root).unwrap();
    }
    let wrapper = prefix.path().join("bin/nsys");
    fs::create_dir(prefix.path().join("bin")).unwrap();
    fs::write(&wrapper, "#!/bin/sh\n").unwrap();
    for hint in [prefix.path(), &wrapper, nsys("2026.1").path()] {
        let release = Nsys::find(Some(hint)).unwrap().release().unwrap();
        assert_eq!(release.to_string(), "2026.1.0", "{hint:?}");
    }
    let other = Nsys::find(Some(Path::new("/bin/sh")));
    assert!(matches!(other, Err(Error::NotFoundAt { .. })), "{other:?}");
}
