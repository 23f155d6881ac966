//! `arm -f` and `disarm -f`, with no cluster. The real kubectl reads what they print.
#![cfg(test)]

use std::process::{Command, Output};

use serde_json::{Value, json};

const MANIFESTS: &str = include_str!("arm.yaml");
const ARM: &str = "arm --runner-image ours --tool-image nsys";

fn with_file(command: &mut Command, text: &str, last: &[&str]) -> Output {
    let file = tempfile::NamedTempFile::with_suffix(".yaml").unwrap();
    std::fs::write(&file, text).unwrap();
    command
        .env("KUBECONFIG", "/dev/null")
        .env_remove("KUBERNETES_SERVICE_HOST");
    command
        .arg("-f")
        .arg(file.path())
        .args(last)
        .output()
        .unwrap()
}

fn gpuprof(line: &str, text: &str) -> Output {
    let words = Vec::from_iter(line.split(' '));
    let mut command = Command::new(env!("CARGO_BIN_EXE_gpuprof"));
    with_file(command.arg(words[0]), text, &words[1..])
}

fn printed(output: Output) -> String {
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn by_kubectl(text: &str) -> Value {
    let mut kubectl = Command::new(gpuprof_tools::kubernetes("kubectl").unwrap());
    let objects = printed(with_file(
        kubectl.args(["annotate", "--local", "-ojson", "a=b"]),
        text,
        &[],
    ));
    let objects = serde_json::Deserializer::from_str(&objects).into_iter::<Value>();
    objects.map(Result::unwrap).collect()
}

/// What each armed command runs.
fn armed_programs(value: &Value) -> Vec<Vec<String>> {
    let command = serde_json::from_value::<Vec<String>>(value.clone()).unwrap_or_default();
    match (gpuprof_session::armed::own_command(&command), value) {
        (Some(own), _) => vec![own.to_vec()],
        (_, Value::Array(items)) => items.iter().flat_map(armed_programs).collect(),
        (_, Value::Object(fields)) => fields.values().flat_map(armed_programs).collect(),
        _ => Vec::new(),
    }
}

#[test]
fn for_openshift_the_added_containers_name_no_user() {
    let names_one = |line: &str| printed(gpuprof(line, MANIFESTS)).contains("runAsUser");
    assert!(names_one(&format!("{ARM} -- entry")));
    assert!(!names_one(&format!("{ARM} --openshift -- entry")));
}

#[test]
fn arming_anew_keeps_the_flags_that_are_left_out() {
    let all = |tool: &str, graphs: &str| {
        let flags = "--runner-image ours --pull-secret mine --openshift";
        let line = format!("arm {flags} --tool-image {tool} --cuda-graphs {graphs} -- entry");
        printed(gpuprof(&line, MANIFESTS))
    };
    let (whole, kernels) = (all("nsys", "whole"), all("nsys", "kernels"));
    assert!(kernels.contains("graphKernels") && !whole.contains("graphKernels"));
    for (line, before, after) in [
        ("arm --cuda-graphs kernels", &whole, &kernels),
        ("arm --cuda-graphs whole", &kernels, &whole),
        ("arm --tool-image other", &kernels, &all("other", "kernels")),
    ] {
        assert_eq!(&printed(gpuprof(line, before)), after, "{line}");
    }
    let disarmed = printed(gpuprof("disarm", &kernels));
    assert_eq!(by_kubectl(&disarmed), by_kubectl(MANIFESTS));
}

#[test]
fn each_gpu_template_is_armed_once_and_comes_back_exactly() {
    let line = format!("{ARM} -- entry $(A)");
    let text = printed(gpuprof(&line, MANIFESTS));
    let armed = by_kubectl(&text);
    let mut programs = armed_programs(&armed);
    let ray = programs.remove(3);
    assert_eq!(
        json!(programs),
        json!([
            ["torchrun"],
            ["lead"],
            ["work"],
            ["entry", "$$(A)"],
            ["transform"],
            ["torchrun", "mine.py"],
            ["torchrun"]
        ])
    );
    let predictor = armed[3]["spec"]["predictor"].as_object().unwrap();
    assert!(predictor.keys().eq(["initContainers", "model", "volumes"]));

    // KubeRay leaves this command alone, and it does what KubeRay's own would.
    assert!(ray.iter().any(|word| word.contains("ray start")));
    let mut script = Command::new(&ray[0]);
    script
        .args(&ray[1..])
        .env("KUBERAY_GEN_RAY_START_CMD", "echo 'ray  runs'");
    assert_eq!(printed(script.output().unwrap()), "ray  runs\n");
    assert_eq!(
        printed(script.args(["echo", "ready"]).output().unwrap()),
        "ready\nray  runs\n"
    );

    for again in [&line, ARM, "arm"] {
        assert_eq!(printed(gpuprof(again, &text)), text, "{again}");
    }
    let disarmed = by_kubectl(&printed(gpuprof("disarm", &text)));
    assert_eq!(disarmed, by_kubectl(MANIFESTS));
}

#[test]
fn a_refusal_names_the_way_out_and_prints_no_manifest() {
    let documents = Vec::from_iter(MANIFESTS.split("\n---\n"));
    let runtime = "{apiVersion: serving.kserve.io/v1alpha1, kind: ServingRuntime, spec: {containers: [{name: a, command: [a]}]}}";
    for (line, text, words) in [
        (
            ARM,
            MANIFESTS,
            "InferenceService model at .spec.predictor: it has no command",
        ),
        (
            ARM,
            documents[4],
            "ClusterTrainingRuntime runtime: put that in the same input",
        ),
        ("arm -c a", runtime, "arm the InferenceService"),
        (
            "arm -c typo",
            documents[0],
            "no pod template has a container typo",
        ),
        ("arm", documents[0], "--runner-image and --tool-image"),
        ("disarm", "print(1)", "must hold Kubernetes objects"),
        ("disarm", "", "must hold Kubernetes objects"),
    ] {
        let output = gpuprof(line, text);
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(said.contains(words), "{said}");
        assert_eq!((output.status.code(), output.stdout), (Some(2), vec![]));
    }
}
