use gpuprof_crds::ProfilingSession;
use gpuprof_diagnosis::{Code, Finding};
use serde_json::{Value, from_value, json};

use super::template::Template;
use crate::config::Config;
use crate::session::tests::{config, draft, first_pod, plain, session};

fn build(session: &ProfilingSession) -> Result<Value, Finding> {
    draft(session)?.into_pod()
}

fn spec_under(config: &Config, session: &ProfilingSession) -> Value {
    let template = Template::of(&session.spec, None);
    let draft = super::build(session, &template, &first_pod(), None, config).unwrap();
    draft.into_pod().unwrap()["spec"].take()
}

#[test]
fn the_pod_stays_on_the_images_architecture_and_one_that_asks_for_another_is_refused() {
    let on = |ours: Option<&str>, selector: Value| {
        let config = Config {
            architecture: ours.map(Into::into),
            ..config()
        };
        let session = session(
            json!({"containers": [{"name": "main"}], "nodeSelector": selector}),
            Value::Null,
        );
        let template = Template::of(&session.spec, None);
        let pod = super::build(&session, &template, &first_pod(), None, &config)?.into_pod()?;
        Ok::<_, Finding>(pod["spec"]["nodeSelector"]["kubernetes.io/arch"].clone())
    };
    let (any, grace) = (|| json!({}), || json!({"kubernetes.io/arch": "arm64"}));
    assert_eq!(on(Some("amd64"), any()).unwrap(), "amd64");
    assert_eq!(on(Some("arm64"), grace()).unwrap(), "arm64");
    assert_eq!(on(None, grace()).unwrap(), "arm64");
    assert_eq!(on(None, any()).unwrap(), Value::Null);
    let cause = on(Some("amd64"), grace()).unwrap_err();
    assert!(cause.summary.contains("an arm64 node"), "{cause:?}");
}

#[test]
fn the_charts_runtime_class_is_for_a_template_that_names_none_and_not_for_a_copy() {
    let k3s = Config {
        runtime_class: Some("nvidia".into()),
        ..config()
    };
    let class = |config: &Config, session: &ProfilingSession| {
        spec_under(config, session)["runtimeClassName"].take()
    };
    let own = json!({"containers": [{"name": "main"}], "runtimeClassName": "own"});
    assert_eq!(class(&k3s, &session(own, Value::Null)), "own");
    let mut session = plain(Value::Null);
    assert_eq!(class(&k3s, &session), "nvidia");
    assert_eq!(class(&config(), &session), Value::Null);
    session.spec.copy_of = from_value(json!({"kind": "Job", "name": "a"})).unwrap();
    assert_eq!(class(&k3s, &session), Value::Null);
}

#[test]
fn on_openshift_no_container_of_ours_names_a_user() {
    let openshift = Config {
        openshift: true,
        ..config()
    };
    let mut session = plain(Value::Null);
    session.spec.nsys = Some(Default::default());
    let names_one = |config: &Config| spec_under(config, &session).to_string().contains("runAs");
    assert!(names_one(&config()) && !names_one(&openshift));
}

#[test]
fn the_pod_keeps_the_templates_own_settings_and_loses_what_would_kill_the_runner() {
    let term = json!({"matchExpressions": [{"key": "pool", "operator": "Exists"}]});
    let mut session = session(
        json!({
            "nodeName": "node7",
            "fieldOfALaterKubernetes": true,
            "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term, term]}}},
            "initContainers": [{"name": "weights"}],
            "containers": [{
                "name": "main", "command": ["python", "$(SCRIPT)"], "livenessProbe": {}, "lifecycle": {},
                "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}, {"name": "A"}],
                "resources": {"limits": {"nvidia.com/gpu": 4, "memory": "8Gi"}},
            }],
        }),
        Value::Null,
    );
    session.spec.ncu = from_value(json!({"kernelName": "regex:a$(b)"})).unwrap();
    let pod = build(&session).unwrap()["spec"].take();

    let main = &pod["containers"][0];
    assert_eq!(main["env"], json!([{"name": "A"}]));
    assert_eq!(pod["imagePullSecrets"], json!([{"name": "mirror"}]));
    let command = main["command"].as_array().unwrap();
    assert_eq!(command[command.len() - 3..], ["--", "python", "$(SCRIPT)"]);
    assert!(command[5].as_str().unwrap().contains("regex:a$$(b)"));
    assert!(
        main["livenessProbe"].is_null() && main["lifecycle"].is_null() && pod["nodeName"].is_null()
    );
    assert_eq!(
        (
            &main["resources"]["limits"]["nvidia.com/gpu"],
            &pod["fieldOfALaterKubernetes"]
        ),
        (&json!(4), &json!(true))
    );
    assert_eq!(
        (
            &pod["initContainers"][1]["resources"]["limits"],
            &pod["initContainers"][2]["name"]
        ),
        (&json!({"memory": "8Gi"}), &json!("weights"))
    );
    let terms = &pod["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
        ["nodeSelectorTerms"];
    assert!(
        [0, 1]
            .iter()
            .all(|index| terms[index]["matchFields"][0]["values"] == json!(["node7"]))
    );
}

#[test]
fn a_field_of_the_wrong_shape_is_an_error_and_never_a_panic() {
    let fields = [
        "volumes",
        "initContainers",
        "affinity",
        "nodeSelector",
        "tolerations",
        "imagePullSecrets",
    ];
    let of_pod = fields.map(|field| {
        (
            field,
            json!({"containers": [{"name": "main"}], field: "oops"}),
        )
    });
    let of_container = ["command", "resources", "securityContext", "volumeMounts"]
        .map(|field| (field, json!({"containers": [{"name": "main", field: 3}]})));
    for (field, pod) in of_pod.into_iter().chain(of_container).chain([
        ("containers", json!("oops")),
        ("containers", json!({"containers": [1]})),
    ]) {
        let cause = build(&session(pod, Value::Null)).unwrap_err();
        assert!(
            cause.code == Code::INVALID_SESSION && cause.summary.contains(field),
            "{cause:?}"
        );
    }
}

#[test]
fn a_recording_that_could_not_end_in_time_is_refused() {
    let mut session = plain(Value::Null);
    session.spec.nsys = from_value(json!({"delaySeconds": 590, "durationSeconds": 10})).unwrap();
    let cause = build(&session).unwrap_err();
    assert!(
        cause.summary.starts_with("timeoutSeconds (600)"),
        "{cause:?}"
    );
}

#[test]
fn the_runner_is_installed_first_and_the_checks_come_before_the_profilers_image() {
    let mut session = plain(Value::Null);
    (session.spec.nsys, session.spec.start_as_root) = (Some(Default::default()), Some(true));
    let pod = build(&session).unwrap();
    let init = pod["spec"]["initContainers"].as_array().unwrap();
    assert_eq!(
        Vec::from_iter(init.iter().map(|it| &it["name"])),
        [
            "gpuprof-runner",
            "gpuprof-user",
            "gpuprof-shell",
            "gpuprof-tool"
        ]
    );
    assert_eq!(init[3]["command"][4], "nsys");
}

#[test]
fn the_container_gets_the_sessions_count_or_keeps_what_it_asks_for() {
    let (whole, mig) = ("nvidia.com/gpu", "nvidia.com/mig-1g.5gb");
    for (resources, count, expected) in [
        (json!({}), None, json!({whole: "1"})),
        (json!({}), Some(2), json!({whole: "2"})),
        (json!({"limits": {whole: 4}}), None, json!({whole: 4})),
        (
            json!({"limits": {mig: 4}, "requests": {mig: 4}}),
            Some(2),
            json!({mig: "2"}),
        ),
        (json!({"claims": [{"name": "own"}]}), Some(2), json!({})),
    ] {
        let mut container = json!({"resources": resources});
        super::ask_for_gpus(&mut container, count).unwrap();
        assert_eq!(container["resources"]["limits"], expected);
        assert!(container["resources"]["requests"][mig].is_null());
    }
}

#[test]
fn a_copys_runner_checks_the_addresses_that_its_template_does_not_show() {
    let container = json!({"env": [{"name": "MASTER_ADDR", "value": "127.0.0.1"}]});
    let checked = |spec| super::plan(&from_value(spec).unwrap(), &container).own_addresses;
    let of_copy = checked(json!({"copyOf": {"kind": "Job", "name": "a"}}));
    assert!(of_copy.contains(&"RAY_ADDRESS".into()) && !of_copy.contains(&"MASTER_ADDR".into()));
    assert_eq!(checked(json!({})), [""; 0]);
}

#[test]
fn each_other_container_of_a_copy_is_checked_for_remote_data_with_what_it_is_given() {
    let mount = |name: &str| json!({"name": name, "mountPath": format!("/{name}")});
    let migrate = json!({
        "name": "migrate", "image": "m", "envFrom": [{"secretRef": {"name": "db"}}],
        "env": [{"name": "OUT", "value": "s3://mine"}, {"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}],
        "volumeMounts": [mount("keys"), mount("work")], "securityContext": {"runAsUser": 7, "privileged": true},
    });
    let pod = json!({
        "initContainers": [{"name": "storage-initializer"}, migrate],
        "containers": [{"name": "main"}, {"name": "upload", "image": "u"}],
        "volumes": [{"name": "keys", "secret": {}}, {"name": "work", "emptyDir": {}}],
    });
    let init = |of: Value| {
        let mut session = session(pod.clone(), Value::Null);
        (session.spec.copy_of, session.spec.container) =
            (from_value(of).unwrap(), Some("main".into()));
        spec_under(&config(), &session)["initContainers"].take()
    };
    let chosen =
        json!({"spec": {"initContainers": [{"name": "migrate", "env": [{"name": "OUT"}]}]}});
    let checked = init(json!({"kind": "Job", "name": "a", "overrides": chosen}));
    let (first, second) = (&checked[1], &checked[2]);
    assert_eq!(
        json!([first["image"], second["image"], checked[3]["name"]]),
        json!(["m", "u", "gpuprof-tool"])
    );
    let guard: Value = serde_json::from_str(first["command"][4].as_str().unwrap()).unwrap();
    assert_eq!(guard, json!({"container": "migrate", "chosen": ["OUT"]}));
    assert_eq!(first["envFrom"], migrate["envFrom"]);
    assert_eq!(
        first["env"],
        json!([migrate["env"][0], {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}])
    );
    assert_eq!(
        first["volumeMounts"].as_array().unwrap()[1..],
        [mount("keys")]
    );
    let security = &first["securityContext"];
    assert!(security["runAsUser"] == 7 && security["privileged"].is_null());

    let allowed = init(json!({"kind": "Job", "name": "a", "remoteData": true}));
    assert_eq!(allowed[1]["name"], "gpuprof-tool");
}
