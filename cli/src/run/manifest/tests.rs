use clap::Parser;
use gpuprof_crds::ProfilingSessionSpec;

use super::*;

#[derive(Parser)]
struct Typed {
    #[command(flatten)]
    subject: SubjectFlags,
    #[command(flatten)]
    spec: SpecFlags,
}

fn flags(line: &str) -> Result<Typed, clap::Error> {
    Typed::try_parse_from(shlex::split(&format!("run {line}")).unwrap())
}

fn from_text(text: &str) -> Result<Vec<Value>> {
    sessions_of(yaml::parse(text)?)
}

fn spec(line: &str) -> Value {
    let Typed { subject, spec } = flags(line).unwrap();
    let base = bases(&subject, &spec).unwrap().remove(0);
    let copied = needs_container_of(&base, &spec).map(|_| "server".into());
    build(base, &spec, &[], copied).unwrap()["spec"].take()
}

#[test]
fn with_no_flags_every_default_is_the_clusters() {
    assert_eq!(
        spec("Deployment.apps/vllm"),
        json!({"copyOf": {"kind": "Deployment", "name": "vllm"}})
    );
    assert_eq!(
        spec("--image my/app --nsys"),
        json!({"nsys": {}, "template": {"spec": {"containers": [{"name": "main", "image": "my/app"}]}}})
    );
}

/// The resource's own types drop a field that they do not know.
#[test]
fn every_flag_is_a_field_of_the_resource() {
    let common = "job/j --timeout 5m --start-timeout 1h --ttl 0 --start-as-root --gpus 2 --gpu-uuid GPU-a,GPU-b \
        --allow-shared --start profiler-api --nvtx-range r --then continue --idle 5s --tool-version 2025.3 -c main \
        --load 'drive --text \"a b\"' --wait-for 8000/health";
    let ncu = "--preset Quick -k regex:a --launch-skip 0 --launch-count 3 --section A --metrics a,b \
        --replay-mode AppRange --clock-control none --ncu-arg --cache-control=none";
    let nsys = "--nsys --trace cuda,nvtx --delay 1 --duration 2s --gpu-metrics --cuda-graphs whole --nsys-arg --sample=none";
    for (tool, options, count) in [("ncu", ncu, 9), ("nsys", nsys, 6)] {
        let built = spec(&format!("{common} {options}"));
        let typed: ProfilingSessionSpec = serde_json::from_value(built.clone()).unwrap();
        assert_eq!(json!(typed), built);
        assert_eq!(built.as_object().unwrap().len(), 11);
        assert_eq!(built[tool].as_object().unwrap().len(), count);
        assert_eq!(
            built["load"],
            json!({"command": ["drive", "--text", "a b"], "waitFor": {"port": 8000, "path": "/health"}})
        );
    }
}

#[test]
fn appended_arguments_are_literal_and_follow_a_manifests_own() {
    let typed = flags("deploy/a --append-arg --eager --append-arg=$(A)").unwrap();
    let base = json!({"spec": {"appendArgs": ["-v"]}});
    let built = build(base, &typed.spec, &[], None).unwrap();
    assert_eq!(
        built["spec"],
        json!({"appendArgs": ["-v", "--eager", "$(A)"]})
    );
}

#[test]
fn a_copys_container_is_changed_by_name() {
    let built = spec("deploy/a -e A=1 -e A=b=c --node-selector x=1,y= -- serve");
    let env = json!([{"name": "A", "value": "b=c"}]);
    let container = json!({"name": "server", "command": ["serve"], "args": [], "env": env});
    assert_eq!(built["container"], "server");
    assert_eq!(
        built["copyOf"]["overrides"]["spec"],
        json!({"containers": [container], "nodeSelector": {"x": "1", "y": ""}})
    );
}

#[test]
fn a_copys_own_flags_are_fields_of_copy_of() {
    assert_eq!(
        spec("job/j --scratch /out --scratch cache --writable logs --alone --remote-data")["copyOf"],
        json!({"kind": "Job", "name": "j", "scratch": ["/out", "cache"], "writable": ["logs"], "alone": true, "remoteData": true})
    );
    assert!(flags("--image i --alone").is_err());
}

#[test]
fn overrides_and_flags_make_one_template() {
    let overrides =
        "{apiVersion: v1, spec: {containers: [{env: [{name: A, value: a}]}], hostIPC: true}}";
    let built = spec(&format!(
        "--image i --overrides '{overrides}' -e B=b --args -- -v"
    ));
    let env = json!([{"name": "A", "value": "a"}, {"name": "B", "value": "b"}]);
    let container = json!({"name": "main", "image": "i", "args": ["-v"], "env": env});
    assert_eq!(
        built["template"],
        json!({"spec": {"containers": [container], "hostIPC": true}})
    );
}

#[test]
fn wait_for_replaces_both_the_manifests_port_and_its_path() {
    let old = json!({"port": 1, "path": "/old"});
    let base = json!({"spec": {"load": {"command": ["old"], "waitFor": old}}});
    for (given, expected) in [
        ("--wait-for 2", json!({"port": 2})),
        ("--wait-for 2/new", json!({"port": 2, "path": "/new"})),
        ("", old),
    ] {
        let flags = flags(&format!("-f - --load new {given}")).unwrap();
        let built = build(base.clone(), &flags.spec, &[], None).unwrap();
        assert_eq!(built["spec"]["load"]["waitFor"], expected, "{given}");
    }
}

#[test]
fn a_printed_session_runs_again_with_the_flags_on_top() {
    let printed = "---\r\nkind: ProfilingSession\r\nmetadata: {name: a, uid: u}\r\nstatus: {phase: Cancelled}\r\n\
        spec: {cancel: true, copyOf: {kind: Job, name: j}, ncu: {launchSkip: 1}, tool: {image: i}}\r\n";
    let flags = flags("-f - --launch-count 2 --tool-path /p").unwrap();
    let spec = json!({"copyOf": {"kind": "Job", "name": "j"}, "ncu": {"launchSkip": 1, "launchCount": 2}, "tool": {"path": "/p"}});
    assert_eq!(
        build(
            from_text(printed).unwrap().remove(0),
            &flags.spec,
            &[],
            None
        )
        .unwrap(),
        json!({"kind": "ProfilingSession", "metadata": {"name": "a"}, "spec": spec})
    );
    for text in ["", "import torch", "[1]", "kind: Pod"] {
        assert!(from_text(text).unwrap_err().to_string().contains("--file"));
    }
    assert_eq!(from_text(&printed.repeat(2)).unwrap().len(), 2);
    let mixed = from_text(&format!("kind: Secret\nmetadata: {{name: s}}\n{printed}"));
    assert!(mixed.unwrap_err().to_string().contains("holds Secret s,"));
}

#[test]
fn a_named_container_is_the_one_with_the_image() {
    for more in ["", "--overrides '{spec: {containers: [{}]}}'"] {
        assert_eq!(
            spec(&format!("--image i -c app {more} -- a"))["template"]["spec"]["containers"],
            json!([{"name": "app", "image": "i", "command": ["a"]}])
        );
    }
    let base = json!({"spec": {"template": {"spec": {"containers": [{"name": "main"}]}}}});
    let built = build(base, &flags("-f - -c app -- a").unwrap().spec, &[], None);
    assert!(built.unwrap_err().to_string().contains("no container"));
}

#[test]
fn a_mistake_is_named_before_anything_is_created() {
    for (line, words) in [
        ("", "--image"),
        ("my/app", "An image follows --image"),
        ("job/a python x.py", "a command follows --"),
        ("jobs.batch.volcano.sh/a", "job/NAME"),
        ("job/a --image i", "cannot be used with"),
        ("job/a --nsys -k gemm", "cannot be used with"),
        ("job/a --duration 5", "--nsys"),
        ("job/a --load 'a && b'", "sh -c"),
        ("job/a --load a --wait-for http://x", "8000/health"),
        ("job/a -e A", "KEY=VALUE"),
        ("job/a --overrides '{containers: []}'", "belongs under"),
    ] {
        let error = flags(line).err().unwrap().to_string();
        assert!(error.contains(words), "{line}: {error}");
    }
}

#[test]
fn any_image_gives_a_valid_name() {
    assert!(new_name("host:5000/team/My_App:1.0@sha256:ab").starts_with("my-app-"));
    for subject in ["", "é/é", "-", &"a.".repeat(200)] {
        crate::values::object_name(&new_name(subject)).unwrap();
    }
}
