use super::*;

fn copy_with(container: &Value, of: Value) -> Made {
    let pod = json!({"metadata": {"name": "llm"}, "spec": {
        "initContainers": [{"name": "storage-initializer", "args": ["s3://models/llm", "/mnt/models"]}],
        "containers": [{"name": "main", "image": "i"}, container],
    }});
    made(WorkloadKind::Pod, &only(pod), of)
}

#[test]
fn a_copy_that_shares_remote_data_is_refused_until_it_is_allowed_or_pointed_elsewhere() {
    for (original, label, elsewhere) in [
        (
            "args: [train, --out, 's3://team/run']",
            "s3://",
            "args: [train, --out, 's3://team/scratch']",
        ),
        (
            "env: [{name: REDIS_HOST, value: jobs}]",
            "REDIS_HOST",
            "env: [{name: REDIS_HOST, value: test}]",
        ),
        (
            "env: [{name: DB_URL, valueFrom: {secretKeyRef: {name: db, key: url}}}]",
            "DB_URL",
            "env: null",
        ),
    ] {
        let container = |fields| yaml(&format!("{{name: side, {fields}}}"));
        let with = |fields| json!({"overrides": {"spec": {"containers": [container(fields)]}}});
        let (original, said) = (container(original), format!("container side has {label}"));
        for of in [json!({}), with("workingDir: /other")] {
            assert_refused(copy_with(&original, of), &Code::REMOTE_DATA, &said);
        }
        copy_with(&original, with(elsewhere)).unwrap();
        copy_with(&original, json!({"remoteData": true})).unwrap();
    }
}

#[test]
fn a_container_that_a_webhook_adds_is_refused_for_an_address_or_any_secret() {
    let main = "{name: main, envFrom: [{secretRef: {name: own}}]}";
    let template = yaml(&format!("spec: {{containers: [{main}]}}"));
    let check = |fields: &str, allowed: bool| {
        let volumes = "[{name: keys, secret: {secretName: db}}, {name: ca, configMap: {}}]";
        let admitted = format!(
            "spec: {{containers: [{main}, {{name: added, {fields}}}], volumes: {volumes}}}"
        );
        let of = json!({"kind": "Job", "name": "a", "remoteData": allowed});
        let of = serde_json::from_value(of).unwrap();
        super::super::remote::check_admitted(&of, &template, &yaml(&admitted))
    };
    for (fields, label) in [
        ("args: ['s3://team']", "s3://"),
        ("env: [{name: VAULT_CONFIG, value: x}]", "VAULT_CONFIG"),
        ("envFrom: [{secretRef: {name: db}}]", "the Secret db"),
        ("volumeMounts: [{name: keys}]", "the Secret db"),
    ] {
        let evidence = check(fields, false).unwrap_err().evidence;
        assert_eq!(evidence, format!("container added has {label}"));
        assert_eq!(check(fields, true), Ok(()));
    }
    assert_eq!(check("volumeMounts: [{name: ca}]", false), Ok(()));
}
