use super::*;

/// `env` is `NAME=VALUE ...`. A command that begins with `sh ` is a script; any other is split at its spaces.
fn pod(owner: &str, env: &str, command: &str) -> Value {
    let env = env.split_whitespace().map(|it| it.split_once('=').unwrap());
    let env: Vec<Value> = env
        .map(|(name, value)| json!({"name": name, "value": value}))
        .collect();
    let command = match command.strip_prefix("sh ") {
        Some(script) => vec!["sh", "-c", script],
        None => command.split(' ').collect(),
    };
    json!({
        "metadata": {"ownerReferences": [{"kind": owner, "name": "j", "controller": true}]},
        "spec": {"containers": [{"name": "main", "env": env, "command": command, "resources": {"limits": {"nvidia.com/gpu": "2"}}}]},
    })
}

fn of(pod: &Value, of: &str) -> Made {
    made(WorkloadKind::Pod, &only(pod.clone()), yaml(of))
}

/// The variables and the command, as [`pod`] takes them.
fn program(template: &Value) -> (String, String) {
    let container = &template["spec"]["containers"][0];
    let env = items(&container["env"]).map(|it| format!("{}={}", name(it), text(&it["value"])));
    let command = words(container).filter(|word| *word != "-c");
    (
        env.collect::<Vec<_>>().join(" "),
        command.collect::<Vec<_>>().join(" "),
    )
}

#[test]
fn one_rank_of_several_is_refused_and_alone_is_a_whole_job() {
    for (owner, env, command, alone_env, alone_command) in [
        (
            "PyTorchJob",
            "MASTER_ADDR=j-master-0 MASTER_PORT=23456 WORLD_SIZE=2 RANK=1 PET_NNODES=2 PET_NODE_RANK=1",
            "python3 mnist.py",
            "MASTER_ADDR=127.0.0.1 MASTER_PORT=23456 WORLD_SIZE=1 RANK=0 PET_NNODES=1 PET_NODE_RANK=0",
            "python3 mnist.py",
        ),
        (
            "PyTorchJob",
            "MASTER_ADDR=localhost WORLD_SIZE=2 RANK=0",
            "python",
            "MASTER_ADDR=localhost WORLD_SIZE=1 RANK=0",
            "python",
        ),
        (
            "",
            "PET_NNODES=1:4 PET_RDZV_ENDPOINT=etcd:2379 PET_RDZV_BACKEND=etcd-v2",
            "torchrun a.py",
            "PET_NNODES=1 PET_RDZV_ENDPOINT=127.0.0.1:2379 PET_RDZV_BACKEND=c10d",
            "torchrun a.py",
        ),
        (
            "",
            "WORLD_SIZE=16 RANK=0",
            "python",
            "WORLD_SIZE=1 RANK=0",
            "python",
        ),
        (
            "",
            "",
            "torchrun --nnodes 2 --node-rank=1 --rdzv_endpoint=j-0.j:29400 a.py --rank 16",
            "",
            "torchrun --nnodes 1 --node-rank=0 --rdzv_endpoint=127.0.0.1:29400 a.py --rank 16",
        ),
        (
            "",
            "MASTER_ADDR=j-0.j",
            "sh torchrun --nproc_per_node=1 --master_addr=$MASTER_ADDR a.py",
            "MASTER_ADDR=127.0.0.1",
            "sh torchrun --nproc_per_node=1 --master_addr=127.0.0.1 a.py",
        ),
        (
            "",
            "",
            "sh export NODE_RANK=${HOSTNAME##*-}; exec torchrun --nnodes \\\n \"$N\" --master_addr=$(head -1 /etc/hosts) a.py",
            "",
            "sh export NODE_RANK=0; exec torchrun --nnodes \\\n 1 --master_addr=127.0.0.1 a.py",
        ),
        (
            "",
            "",
            "sh bash -c \"torchrun --nnodes=2\" && echo \"done\"",
            "",
            "sh bash -c \"torchrun --nnodes=1\" && echo \"done\"",
        ),
        (
            "",
            "",
            "accelerate launch --num_machines 4 --num_processes 8 --machine_rank 3 --main_process_ip 10.0.0.1 a.py",
            "",
            "accelerate launch --num_machines 1 --num_processes 2 --machine_rank 0 --main_process_ip 127.0.0.1 a.py",
        ),
        (
            "",
            "",
            "deepspeed --num_nodes=2 a.py",
            "",
            "deepspeed --num_nodes=1 a.py",
        ),
        (
            "",
            "",
            "python a.py trainer.num_nodes=4",
            "",
            "python a.py trainer.num_nodes=1",
        ),
        (
            "",
            "",
            "python a.py --dist-url tcp://head:1 --world-size 4 --rank 3",
            "",
            "python a.py --dist-url tcp://127.0.0.1:1 --world-size 1 --rank 0",
        ),
        (
            "TFJob",
            r#"TF_CONFIG={"cluster":{"worker":["a:1","b:1"]}}"#,
            "python",
            "",
            "python",
        ),
        (
            "",
            "WORLD_SIZE=2 RANK=1",
            "python",
            "WORLD_SIZE=1 RANK=0",
            "python",
        ),
        (
            "",
            "LWS_GROUP_SIZE=2 DP_SIZE_LOCAL=8",
            "sh vllm serve m --data-parallel-size $((LWS_GROUP_SIZE*DP_SIZE_LOCAL)) --data-parallel-size-local 8 --headless; echo",
            "LWS_GROUP_SIZE=1 DP_SIZE_LOCAL=8",
            "sh vllm serve m --data-parallel-size 2 --data-parallel-size-local 2 ; echo",
        ),
        (
            "",
            "",
            "vllm serve m -tp 2 -dp 4 -dpl 2 --headless",
            "",
            "vllm serve m -tp 2 -dp 1 -dpl 1",
        ),
        (
            "",
            "",
            "torchrun --nnodes 2 sim.py --headless",
            "",
            "torchrun --nnodes 1 sim.py --headless",
        ),
        (
            "",
            "RAY_ADDRESS=head:6379",
            "python --ray-address auto",
            "",
            "python --ray-address auto",
        ),
        (
            "",
            "",
            "sh torchrun --rdzv_endpoint=\"$HEAD\":\"$PORT\"",
            "",
            "sh torchrun --rdzv_endpoint=127.0.0.1:\"$PORT\"",
        ),
        (
            "JAXJob",
            "COORDINATOR_ADDRESS=j-0 NUM_PROCESSES=2 PROCESS_ID=1",
            "python",
            "COORDINATOR_ADDRESS=127.0.0.1 NUM_PROCESSES=1 PROCESS_ID=0",
            "python",
        ),
    ] {
        let pod = pod(owner, env, command);
        for way_out in ["--alone", "gpuprof capture"] {
            assert_refused(of(&pod, "{}"), &Code::ONE_RANK_OF_MANY, way_out);
        }
        let (template, _) = of(&pod, "{alone: true}").unwrap();
        assert_eq!(program(&template), (alone_env.into(), alone_command.into()));
        of(&template, "{}").unwrap();
    }
}

#[test]
fn a_job_of_one_pod_and_a_replica_are_copied_as_they_are() {
    for (owner, env, command) in [
        ("", "", "torchrun --standalone --nproc-per-node=8 a.py"),
        (
            "",
            "N=1",
            "torchrun --nnodes=$(N) --node_rank 0 --rdzv-endpoint=localhost:0 a.py",
        ),
        (
            "",
            "",
            "sh NNODES=${NNODES:-1}; torchrun --nnodes=$NNODES --master_addr=$(hostname -i) a.py",
        ),
        (
            "",
            "MASTER_ADDR=127.0.0.1 WORLD_SIZE=2 RANK=0",
            "python spawn.py",
        ),
        (
            "",
            "RANK=16",
            "python lora.py --rank 8 --num_nodes 5000 --init-method xavier --dist-url env://",
        ),
        ("", "", "mpirun -np 2 -H localhost:2 a.out"),
        (
            "",
            "RAY_ADDRESS=auto",
            "sh ray start --head && vllm serve m --host 0.0.0.0 --tensor-parallel-size 2",
        ),
        ("StatefulSet", "", "vllm serve m --pipeline-parallel-size 2"),
        ("TFJob", "", "python"),
        ("", "", "deepspeed --hostfile /dev/null a.py"),
        ("", "", "sh deepspeed --hostfile=\"None\" a.py"),
        ("", "", "python a.py --ray-address auto"),
        ("", "", "sh python a.py --ray_address=local; echo"),
        (
            "",
            "",
            "sh NNODES=${NNODES:-\"1\"}; torchrun --nnodes=$NNODES a.py",
        ),
        ("", "", "sh torchrun --nnodes=\"${N:-\"1\"}\" a.py"),
        (
            "",
            "MASTER_ADDR=localhost",
            "sh torchrun --rdzv_endpoint=\"$MASTER_ADDR\":29500 a.py",
        ),
    ] {
        let (template, _) = of(&pod(owner, env, command), "{}").unwrap();
        assert_eq!(program(&template), (env.into(), command.into()));
    }
}

#[test]
fn the_only_rank_of_a_job_does_not_call_its_original() {
    let pod = pod(
        "PyTorchJob",
        "MASTER_ADDR=j-master-0 WORLD_SIZE=1",
        "python",
    );
    assert_eq!(
        program(&of(&pod, "{}").unwrap().0).0,
        "MASTER_ADDR=127.0.0.1 WORLD_SIZE=1"
    );
}

#[test]
fn what_only_drives_other_pods_needs_a_command_too() {
    let own = "{alone: true, overrides: {spec: {containers: [{name: main, command: [python]}]}}}";
    for (owner, command) in [
        ("MPIJob", "/usr/sbin/sshd -De"),
        ("RayCluster", "sh ray start --head --block"),
        ("", "sh ray start --address=head:6379 --block"),
        ("", "mpirun -np 4 --host a,b a.out"),
        ("", "deepspeed --hostfile /job/hosts a.py"),
        ("", "deepspeed --hostfile local a.py"),
        ("", "sh RAY_ADDRESS=head:6379 python --ray-address auto"),
    ] {
        let pod = pod(owner, "RAY_ADDRESS=head:6379", command);
        assert_refused(
            of(&pod, "{alone: true}"),
            &Code::ONE_RANK_OF_MANY,
            "after -- a command",
        );
        assert_eq!(
            program(&of(&pod, own).unwrap().0),
            (String::new(), "python".into())
        );
    }
}

#[test]
fn an_owner_alone_can_show_that_there_are_other_ranks() {
    let job = |spec: &str, labels: &str, command: &str| {
        let mut job = json!({"metadata": {"name": "j"}, "spec": yaml(spec)});
        job["spec"]["template"] = pod("", "", command);
        job["spec"]["template"]["metadata"] = json!({"labels": yaml(labels)});
        let of_job = made(WorkloadKind::Job, &only(job.clone()), json!({}));
        let original = Original {
            workload: job.clone(),
            ..only(job["spec"]["template"].clone())
        };
        assert_eq!(
            made(WorkloadKind::Pod, &original, json!({})).is_ok(),
            of_job.is_ok()
        );
        of_job.err().map(|cause| cause.evidence)
    };
    let indexed = "{completionMode: Indexed, parallelism: 4, completions: 2}";
    assert_eq!(
        job(indexed, "{}", "train.sh").unwrap(),
        "the indexed Job j runs 2 pods at once"
    );
    assert_eq!(job(indexed, "{}", "torchrun --standalone a.py"), None);
    assert_eq!(
        job(
            "{completionMode: Indexed, parallelism: 1, completions: 9}",
            "{}",
            "a"
        ),
        None
    );
    let set = |jobs| {
        format!(
            "{{jobset.sigs.k8s.io/jobset-name: s, jobset.sigs.k8s.io/global-replicas: '{jobs}'}}"
        )
    };
    assert_eq!(
        job("{}", &set(2), "a").unwrap(),
        "it belongs to the JobSet s"
    );
    assert_eq!(job("{}", &set(1), "a"), None);
}

#[test]
fn a_leader_worker_sets_template_runs_alone_without_its_webhook() {
    let command = "vllm serve m --tensor-parallel-size 8 --pipeline-parallel-size 2 --nnodes $(LWS_GROUP_SIZE) --master-addr $(LWS_LEADER_ADDRESS) --headless";
    let mut template = pod("", "", command);
    template["metadata"] = yaml(
        "{labels: {leaderworkerset.sigs.k8s.io/name: m}, annotations: {leaderworkerset.sigs.k8s.io/size: '2'}}",
    );
    let set = only(json!({"spec": {"template": template}}));
    assert_refused(
        made(WorkloadKind::StatefulSet, &set, json!({})),
        &Code::ONE_RANK_OF_MANY,
        "group of 2",
    );
    let (template, _) = made(WorkloadKind::StatefulSet, &set, json!({"alone": true})).unwrap();
    assert_eq!(template["metadata"], yaml("{labels: {}, annotations: {}}"));
    let (env, command) = program(&template);
    assert_eq!(
        env,
        "LWS_WORKER_INDEX=0 LWS_GROUP_SIZE=1 LWS_LEADER_ADDRESS=127.0.0.1"
    );
    assert_eq!(
        command,
        "vllm serve m --tensor-parallel-size 2 --pipeline-parallel-size 1 --nnodes $(LWS_GROUP_SIZE) --master-addr $(LWS_LEADER_ADDRESS)"
    );
}

#[test]
fn alone_it_waits_for_no_peer_and_no_config_map_leads_it_to_one() {
    let mut pod = pod("PyTorchJob", "PET_MASTER_ADDR=j-master-0", "train.sh");
    pod["spec"]["containers"][0]["envFrom"] = yaml("[{configMapRef: {name: ranks}}]");
    pod["spec"]["initContainers"] = yaml(
        "[{name: init-pytorch}, {name: fetch}, {name: wait, args: ['until ping j-master-0; do :; done']}]",
    );
    let (template, _) = of(&pod, "{alone: true}").unwrap();
    assert!(
        items(&template["spec"]["initContainers"])
            .map(name)
            .eq(["fetch"])
    );
    let (env, _) = program(&template);
    for masked in [
        "RANK=0 WORLD_SIZE=1 MASTER_ADDR=127.0.0.1",
        "PET_MASTER_ADDR=127.0.0.1",
        "PET_RDZV_ENDPOINT=127.0.0.1:",
        "RAY_ADDRESS=local",
    ] {
        assert!(env.contains(masked), "{env}");
    }
}

#[test]
fn alone_leaves_what_the_overrides_give_or_refuses_it() {
    let rank = pod(
        "",
        "MASTER_ADDR=j-0 WORLD_SIZE=8 RANK=1",
        "torchrun --nnodes 4",
    );
    let with = |given: &str| {
        of(
            &rank,
            &format!(
                "{{alone: true, overrides: {{spec: {{containers: [{{name: main, {given}}}]}}}}}}"
            ),
        )
    };
    for (given, world, command) in [
        (
            "env: [{name: WORLD_SIZE, value: '2'}]",
            2,
            "torchrun --nnodes 1",
        ),
        (
            "command: [vllm, --pipeline-parallel-size, '2', --headless]",
            1,
            "vllm --pipeline-parallel-size 2 --headless",
        ),
        ("args: [--dp-size=2]", 1, "torchrun --nnodes 1 --dp-size=2"),
        (
            "command: [a, '--master-addr=$(MASTER_ADDR)']",
            1,
            "a --master-addr=$(MASTER_ADDR)",
        ),
    ] {
        let env = format!("MASTER_ADDR=127.0.0.1 WORLD_SIZE={world} RANK=0");
        assert_eq!(program(&with(given).unwrap().0), (env, command.into()));
    }
    for (given, shown) in [
        ("env: [{name: WORLD_SIZE, value: '4'}]", "WORLD_SIZE=4"),
        ("env: [{name: RANK, value: '3'}]", "RANK=3"),
        ("env: [{name: MASTER_ADDR, value: j-1}]", "MASTER_ADDR=j-1"),
        (
            "env: [{name: RAY_ADDRESS, value: 'head:6379'}]",
            "RAY_ADDRESS",
        ),
        ("command: [torchrun, --nnodes=2]", "--nnodes=2"),
    ] {
        assert_refused(
            with(given),
            &Code::ONE_RANK_OF_MANY,
            &format!("the overrides give it {shown}"),
        );
    }
}

#[test]
fn a_server_that_registers_itself_is_refused_until_it_no_longer_would() {
    let etcd = "DYN_NAMESPACE=prod ETCD_ENDPOINTS=http://etcd:2379";
    let (worker, chat) = (
        "python -m dynamo.vllm",
        "python -m fastchat.serve.model_worker --controller-address http://c:1",
    );
    for (env, command, given, is_refused) in [
        (etcd, worker, "image: a", true),
        (etcd, "start.sh", "image: a", true),
        (
            "ETCD_ENDPOINTS=etcd:2379",
            "sh python -m dynamo.sglang",
            "image: a",
            true,
        ),
        (etcd, worker, "env: [{name: DEBUG, value: '1'}]", true),
        (etcd, worker, "args: [--enforce-eager]", true),
        (
            etcd,
            worker,
            "env: [{name: DYN_DISCOVERY_BACKEND, value: kubernetes}]",
            false,
        ),
        (
            etcd,
            worker,
            "env: [{name: DYN_DISCOVERY_BACKEND, value: mem}]",
            false,
        ),
        (
            etcd,
            worker,
            "env: [{name: DYN_NAMESPACE, value: test}]",
            false,
        ),
        (
            etcd,
            worker,
            "env: [{name: ETCD_ENDPOINTS, value: other}]",
            false,
        ),
        (etcd, worker, "command: [python, bench.py]", false),
        (
            "DYN_NAMESPACE=a ETCD_ENDPOINTS=localhost:2379",
            worker,
            "image: a",
            false,
        ),
        ("ETCD_ENDPOINTS=etcd:2379", "python", "image: a", false),
        ("", chat, "image: a", true),
        ("", chat, "args: [--no-register]", false),
        (
            "",
            "lmdeploy serve api_server m --proxy-url=http://p:1",
            "image: a",
            true,
        ),
    ] {
        let overrides =
            format!("{{overrides: {{spec: {{containers: [{{name: main, {given}}}]}}}}}}");
        let code = of(&pod("", env, command), &overrides)
            .err()
            .map(|it| it.code);
        assert_eq!(
            code,
            is_refused.then_some(Code::QUEUE_WORKER),
            "{env} {command} {given}"
        );
    }
}
