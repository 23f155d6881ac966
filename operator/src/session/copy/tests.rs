mod labels;
mod overrides;
mod ranks;
mod remote;
mod volumes;

use gpuprof_crds::Program;
use gpuprof_diagnosis::Code;

use super::blame::blame_volumes;
use super::draft::workload_of;
use super::guards::check_admitted;
use super::labels::UNMANAGED;
use super::overrides::restore_nulls;
use super::*;
use crate::session::json::*;

const LOGS: &str = "FallbackToLogsOnError";

type Made = Result<(Value, Copied), Finding>;

fn yaml(text: &str) -> Value {
    serde_saphyr::from_str(text).unwrap()
}

fn only(object: Value) -> Original {
    Original {
        object,
        ..Original::default()
    }
}

/// `of` is copyOf, but for its kind and name.
fn made(kind: WorkloadKind, original: &Original, mut of: Value) -> Made {
    (of["kind"], of["name"]) = (json!(kind), json!("llm"));
    let spec: ProfilingSessionSpec = serde_json::from_value(json!({"copyOf": of})).unwrap();
    make(&spec, spec.copy_of.as_ref().unwrap(), original)
}

fn copy(kind: WorkloadKind, original: &Value, overrides: Value) -> Made {
    made(
        kind,
        &only(original.clone()),
        json!({"overrides": overrides}),
    )
}

#[track_caller]
fn assert_refused(made: Made, code: &Code, words: &str) {
    let cause = made.unwrap_err();
    let said = [&*cause.summary, &cause.evidence, &cause.fix].join("\n");
    assert!(
        cause.code == *code && said.contains(words),
        "{words}: {cause:?}"
    );
}

fn server() -> Value {
    json!({
        "metadata": {
            "labels": {"app": "llm", "tier": "serving", "sidecar.istio.io/inject": "true"},
            "annotations": {"prometheus.io/scrape": "true", "linkerd.io/inject": "enabled"},
        },
        "spec": {
            "restartPolicy": "Always", "hostNetwork": true, "priorityClassName": "production",
            "affinity": {"podAntiAffinity": {}, "nodeAffinity": {}},
            "initContainers": [{"name": "mesh", "startupProbe": {}, "livenessProbe": {}}],
            "containers": [
                {"name": "proxy", "lifecycle": {}, "ports": [{"containerPort": 80, "hostPort": 80}]},
                {
                    "name": "model", "args": ["a"], "readinessProbe": {},
                    "env": [{"name": "A", "valueFrom": {}}, {"name": "B", "value": "b"}],
                    "resources": {"limits": {"nvidia.com/gpu": "1"}},
                    "volumeMounts": [{"name": "weights", "mountPath": "/weights"}],
                },
            ],
            "volumes": [{"name": "weights", "persistentVolumeClaim": {"claimName": "w"}}],
        },
    })
}

fn workload(mut spec: Value) -> Value {
    spec["template"] = server();
    spec["selector"] = json!({"matchLabels": {"app": "llm"}});
    let labels = json!({"kueue.x-k8s.io/queue-name": "team"});
    json!({"metadata": {"name": "llm", "labels": labels}, "spec": spec})
}

fn overridden(overrides: Value) -> Result<(Value, Copied), Finding> {
    copy(WorkloadKind::Deployment, &workload(json!({})), overrides)
}

#[test]
fn a_copy_loses_what_would_bring_it_traffic_and_lists_each_change() {
    let (template, copied) = overridden(Value::Null).unwrap();
    assert_eq!(
        template["metadata"],
        json!({
            "labels": {"kueue.x-k8s.io/queue-name": "team", "sidecar.istio.io/inject": "true", "tier": "serving"},
            "annotations": {"linkerd.io/inject": "enabled"},
        })
    );
    let spec = &template["spec"];
    let affinity = spec["affinity"].as_object().unwrap();
    assert!(affinity.keys().eq(["nodeAffinity", "podAffinity"]));
    let preferred = &affinity["podAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"][0];
    assert_eq!(
        preferred["podAffinityTerm"]["labelSelector"]["matchLabels"],
        server()["metadata"]["labels"]
    );
    assert_eq!(
        [&spec["initContainers"][0], &spec["containers"][0]],
        [
            &json!({"name": "mesh", "startupProbe": {}, "terminationMessagePolicy": LOGS}),
            &json!({"name": "proxy", "ports": [{"containerPort": 80}], "terminationMessagePolicy": LOGS})
        ]
    );
    assert_eq!(
        (copied.container.as_str(), copied.program),
        ("model", Program::Entrypoint)
    );
    assert_eq!(
        copied.changes,
        [
            "dropped annotations: prometheus.io/scrape",
            "dropped from the pod: hostNetwork, priorityClassName, podAntiAffinity",
            "set restartPolicy to Never",
            "dropped from container mesh: livenessProbe",
            "dropped from container proxy: lifecycle, hostPort 80",
            "dropped from container model: readinessProbe",
            "added a preference for the original's node, which has its claims",
            "added a readiness gate that never opens",
            "added the workload's label kueue.x-k8s.io/queue-name",
            "made volume weights read-only, at /weights",
            "dropped labels: app",
        ]
    );
}

#[test]
fn a_running_pod_loses_its_place_and_the_device_that_it_shares() {
    let pod = json!({
        "metadata": {"name": "llm", "uid": "u", "annotations": {"cni.projectcalico.org/podIP": "10.0.0.1"}},
        "spec": {
            "nodeName": "node1", "priority": 7, "ephemeralContainers": [{}], "restartPolicy": "Never",
            "resourceClaims": [{"name": "same", "resourceClaimName": "c"}, {"name": "own", "resourceClaimTemplateName": "t"}],
            "containers": [{"name": "main", "resources": {"claims": [{"name": "same"}, {"name": "own"}]}}],
        },
    });
    let (template, _) = copy(WorkloadKind::Pod, &pod, Value::Null).unwrap();
    assert_eq!(
        template,
        json!({
            "metadata": {"labels": {}, "annotations": {}},
            "spec": {
                "restartPolicy": "Never",
                "resourceClaims": [{"name": "own", "resourceClaimTemplateName": "t"}],
                "containers": [{"name": "main", "resources": {"claims": [{"name": "own"}]}, "terminationMessagePolicy": LOGS}],
                "readinessGates": [{"conditionType": "gpuprof.dev/serving"}],
            },
        })
    );
}

#[test]
fn a_copy_gets_what_its_controller_would_have_added() {
    let set = workload(json!({
        "ordinals": {"start": 3},
        "volumeClaimTemplates": [{"metadata": {"name": "weights"}}],
    }));
    let (template, _) = copy(WorkloadKind::StatefulSet, &set, Value::Null).unwrap();
    assert_eq!(
        template["spec"]["volumes"],
        json!([{"name": "weights", "persistentVolumeClaim": {"claimName": "weights-llm-3", "readOnly": true}}])
    );

    let job = workload(json!({"completionMode": "Indexed"}));
    let (template, _) = copy(WorkloadKind::Job, &job, Value::Null).unwrap();
    assert_eq!(
        template["spec"]["containers"][1]["env"][0],
        json!({"name": "JOB_COMPLETION_INDEX", "value": "0"})
    );
}

#[test]
fn variables_and_files_read_what_they_would_in_the_original() {
    let reads = |name: &str, path: &str| json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": format!("metadata.{path}")}}});
    let mut set = workload(json!({"ordinals": {"start": 3}}));
    let spec = &mut set["spec"]["template"]["spec"];
    spec["containers"][1]["env"] = json!([
        reads("SHARD", "labels['apps.kubernetes.io/pod-index']"),
        reads("APP", "labels['app']"),
        reads("SCRAPE", "annotations['prometheus.io/scrape']"),
        reads("TIER", "labels['tier']"),
        reads("NONE", "labels['absent']"),
    ]);
    spec["volumes"] = yaml(
        r#"
        - {name: a, downwardAPI: {items: [{path: all, fieldRef: {fieldPath: metadata.labels}}]}}
        - {name: b, projected: {sources: [{downwardAPI: {items: [{path: app, fieldRef: {fieldPath: "metadata.labels['app']"}}]}}]}}"#,
    );
    let (template, _) = copy(WorkloadKind::StatefulSet, &set, Value::Null).unwrap();
    assert_eq!(
        template["spec"]["containers"][1]["env"],
        json!([
            {"name": "SHARD", "value": "3"}, {"name": "APP", "value": "llm"}, {"name": "SCRAPE", "value": "true"},
            reads("TIER", "labels['tier']"), reads("NONE", "labels['absent']"),
        ])
    );
    let file = |source: &Value| {
        let field = &source["downwardAPI"]["items"][0]["fieldRef"];
        downward::read(&template["metadata"], field).unwrap()
    };
    let volumes = &template["spec"]["volumes"];
    assert!(file(&volumes[0]).starts_with("app=\"llm\"\napps.kubernetes.io/pod-index=\"3\"\n"));
    assert_eq!(file(&volumes[1]["projected"]["sources"][0]), "llm");

    let mut job = workload(json!({"completionMode": "Indexed"}));
    job["spec"]["template"]["spec"]["containers"][1]["env"] = json!([
        reads("RANK", &format!("annotations['{COMPLETION_INDEX}']")),
        reads("SHARD", &format!("labels['{COMPLETION_INDEX}']")),
    ]);
    let (template, _) = copy(WorkloadKind::Job, &job, Value::Null).unwrap();
    let env = &template["spec"]["containers"][1]["env"];
    let rank = downward::read(&template["metadata"], &env[1]["valueFrom"]["fieldRef"]);
    assert_eq!(
        (rank.as_deref(), &env[2]["value"]),
        (Some("0"), &json!("0"))
    );
}

#[test]
fn a_pod_that_has_its_pod_defaults_does_not_get_them_again() {
    let pod = "{metadata: {annotations: {poddefault.admission.kubeflow.org/poddefault-data: '1'}}, spec: {containers: [{name: main}]}}";
    let (template, _) = copy(WorkloadKind::Pod, &yaml(pod), Value::Null).unwrap();
    let annotations = &template["metadata"]["annotations"];
    assert_eq!(
        annotations["poddefault.admission.kubeflow.org/exclude"],
        "true"
    );
}

#[test]
fn a_plain_queue_worker_is_refused_until_it_is_given_other_work() {
    for (job, words) in [
        (
            "{metadata: {labels: {scaledjob.keda.sh/name: q}}, spec: {template: {spec: {containers: [{name: main}]}}}}",
            "KEDA",
        ),
        (
            "{spec: {parallelism: 3, template: {spec: {containers: [{name: main}]}}}}",
            "work queue",
        ),
        (
            "{spec: {template: {spec: {containers: [{name: main, args: [sh, -c, /bin/celery -A app worker]}]}}}}",
            "celery",
        ),
    ] {
        assert_refused(
            copy(WorkloadKind::Job, &yaml(job), Value::Null),
            &Code::QUEUE_WORKER,
            words,
        );
        let other = yaml("{spec: {containers: [{name: main, env: [{name: QUEUE, value: test}]}]}}");
        copy(WorkloadKind::Job, &yaml(job), other).unwrap();
    }
}

#[test]
fn a_copy_of_an_armed_pod_is_a_copy_of_its_own_program() {
    let mut pod = server();
    pod["spec"]["containers"][1]["command"] = json!(["serve"]);
    let how = arming::Arming {
        container: "model",
        ..arming::Arming::default()
    };
    let armed = arming::arm(&pod, &how).unwrap();
    let (template, mut copied) = copy(WorkloadKind::Pod, &armed, Value::Null).unwrap();
    assert_eq!(copied.changes.remove(0), "disarmed it");
    let plain = copy(WorkloadKind::Pod, &pod, Value::Null).unwrap();
    assert_eq!((template, copied), plain);
}
