use super::*;

fn attach(session: &str, gpu_metrics: bool) -> Event {
    let session = session.into();
    Event::Request(Request::Attach(Window {
        session,
        seconds: 10,
        gpu_metrics,
    }))
}

fn event(word: &str) -> Event {
    let open = |seconds| Event::Request(Request::Open { seconds });
    match word {
        "attach" => attach("a", false),
        "attach-metrics" => attach("a", true),
        "other" => attach("b", false),
        "prepare" => Event::Request(Request::Prepare {
            prefix: Vec::new(),
            image: None,
            gpus: Vec::new(),
            secrets: Default::default(),
        }),
        "open" => open(300),
        "open-briefly" => open(4),
        "stop" => Event::Request(Request::Stop),
        "pack" => Event::Request(Request::Pack),
        "send" => Event::Request(Request::Send {
            kind: FileKind::Log,
        }),
        "dismiss" => Event::Request(Request::Dismiss),
        "left" => Event::AgentLeft,
        "checked" => Event::Did(0, Ok(Done::Checked { tool: "1".into() })),
        "started" => Event::Did(0, Ok(Done::Started { unix_ms: 7 })),
        "stopped" => Event::Did(0, Ok(Done::Stopped)),
        "packed" => Event::Did(0, Ok(Done::Packed(Report::Empty, Vec::new()))),
        "failed" => Event::Did(0, Err(Code::TOOL_NOT_FOUND.into())),
        other => panic!("{other}"),
    }
}

/// Plays events, and ticks at each number of seconds. Returns the effects of all after the bar.
fn play(script: &str) -> String {
    let (mut machine, mut now, mut seen) = (Standby::default(), Duration::ZERO, Vec::new());
    let script = script.replace("READY", "attach prepare checked");
    let script = script.replace("METRICS", "attach-metrics prepare checked");
    for word in script.split(' ') {
        let event = match word.parse() {
            _ if word == "|" => {
                seen.clear();
                continue;
            }
            Ok(seconds) => {
                now = Duration::from_secs(seconds);
                Event::Tick
            }
            Err(_) => event(word),
        };
        let name = |it: String| it.split([' ', '(']).next().unwrap().to_owned();
        for effect in machine.step(event, now) {
            seen.push(match (effect, machine.stage()) {
                (Effect::Tell, Some(Stage::Ended { outcome })) => {
                    format!("<Ended:{:?}>", outcome.stopped)
                }
                (Effect::Tell, Some(stage)) => format!("<{}>", name(format!("{stage:?}"))),
                (Effect::Tell, None) => continue,
                (Effect::Do(_, work), _) => name(format!("{work:?}")),
                (other, _) => name(format!("{other:?}")),
            });
        }
    }
    seen.join(" ")
}

#[test]
fn each_session_meets_a_new_runner_and_no_recording_is_left_running() {
    for (script, expected) in [
        (
            "READY open started 10 stopped pack packed send dismiss other",
            "<Waiting> Check <Ready> Start <Profiling> Stop <Ended:None> Pack <Packed> Send Clear <Waiting>",
        ),
        ("prepare open stop pack send dismiss", ""),
        ("attach | open stop pack send", ""),
        // The window counts from when nsys records.
        ("READY open 5 started | 14", ""),
        ("READY open 5 started | 15", "Stop"),
        (
            "READY open-briefly started | 4 stopped",
            "Stop <Ended:Some(Deadline)>",
        ),
        (
            "READY open started | stop stop stopped",
            "Stop <Ended:Some(Asked)>",
        ),
        (
            "READY open | stop started stopped",
            "<Profiling> Stop <Ended:Some(Asked)>",
        ),
        // The agent restarts, or stays away.
        ("READY open | left attach open started", "<Profiling>"),
        (
            "READY open started | left 10 stopped attach 900",
            "Stop <Ended:None> <Ended:None>",
        ),
        ("READY open started left 10 stopped | 599", ""),
        (
            "READY open started left 10 stopped | 600 attach",
            "Clear <Waiting>",
        ),
        // Another session comes, and the earlier one's work is not taken for its own.
        (
            "READY open started | other stopped 900",
            "Stop Clear <Waiting>",
        ),
        ("READY open | dismiss started stopped 900", "Stop Clear"),
        ("attach prepare other prepare | checked failed", ""),
        // nsys fails, or hangs.
        ("attach prepare | failed open", "<Refused> Clear"),
        ("READY open started 10 | failed 900", "<Refused> Clear"),
        ("READY open | 49", ""),
        ("READY open | 50 failed", "KillProfiler <Refused> Clear"),
        ("READY open started 10 | 69", ""),
        ("READY open started 10 | 70", "KillProfiler <Refused> Clear"),
        // A slow stop may keep the counters until they are wanted back, and 9 s more.
        ("METRICS open started 10 | 69 stopped", "<Ended:None>"),
        ("METRICS open started 10 15 stop | 23", ""),
        (
            "METRICS open started 10 15 stop | 24",
            "KillProfiler <Refused> Clear",
        ),
        (
            "METRICS open started stop | 9",
            "KillProfiler <Refused> Clear",
        ),
        (
            "METRICS open-briefly started 4 | 13",
            "KillProfiler <Refused> Clear",
        ),
        ("METRICS open started 10 dismiss | 19", "KillProfiler"),
        ("METRICS open-briefly | 13", "KillProfiler <Refused> Clear"),
        ("READY open dismiss started | 50", "KillProfiler"),
    ] {
        assert_eq!(play(script), expected, "{script}");
    }
}
