use gpuprof_diagnosis::Access;

use super::*;

fn observed(modes: GpuModes) -> GpuObservation {
    let mut gpu = GpuObservation {
        modes: Some(modes),
        ..Default::default()
    };
    gpu.information.uuid = Some("GPU-b".into());
    gpu
}

/// Each GPU's UUID, and how it is shared.
fn given(ids: &[&str]) -> Result<Vec<(String, String)>, Finding> {
    let known = [("GPU-a", 0), ("GPU-b", 1)].map(|(uuid, minor)| GpuReadiness {
        uuid: uuid.into(),
        minor: Some(minor),
        ..Default::default()
    });
    let seen = observed(GpuModes {
        mig_devices: vec!["MIG-c".into()],
        ..Default::default()
    });
    let allocation = Allocation {
        from_plugin: ids.iter().map(|id| (*id).into()).collect(),
        known: known.into(),
        seen: vec![seen],
        ..Allocation::default()
    };
    let given = allocation.resolve()?;
    let pair = |it: PodGpu| {
        let instance = it.instances.first().map(|_| "MIG instance".to_owned());
        let how = it.shared.or(instance).unwrap_or_default();
        (it.gpu.uuid.clone(), how)
    };
    Ok(given.into_iter().map(pair).collect())
}

#[test]
fn every_form_of_device_id_leads_to_its_gpu_and_says_whether_it_is_a_share() {
    let whole = |uuid: &str| (uuid.to_owned(), String::new());
    assert_eq!(
        given(&["nvidia1", "GPU-a"]),
        Ok(vec![whole("GPU-b"), whole("GPU-a")])
    );
    for (id, part) in [
        ("GPU-b::3", "replica"),
        ("MIG-c", "MIG instance"),
        ("MIG-c::1", "replica"),
        ("MIG-GPU-b/7/0", "MIG instance"),
        ("nvidia1/gi0", "MIG instance"),
        ("nvidia1/vgpu0", "replica"),
        ("nvidia1/gi0/vgpu0", "replica"),
    ] {
        let given = given(&[id]).unwrap();
        assert!(
            given[0].0 == "GPU-b" && given[0].1.contains(part),
            "{id}: {given:?}"
        );
    }
}

#[test]
fn several_replicas_are_one_gpu_and_still_a_share() {
    let given = given(&["GPU-a::0", "GPU-a::1"]).unwrap();
    assert!(given.len() == 1 && !given[0].1.is_empty(), "{given:?}");
}

#[test]
fn an_id_of_no_known_gpu_is_refused() {
    for ids in [&[][..], &["GPU-z"], &["MIG-z"], &["nvidia7"], &[""]] {
        assert_eq!(given(ids).unwrap_err().code, Code::GPU_NOT_ALLOCATED);
    }
}

#[test]
fn only_live_processes_of_others_make_a_gpu_shared() {
    let other = |compute_pids: &[u32], mps| {
        let modes = GpuModes {
            compute_pids: Some(compute_pids.into()),
            mps,
            ..Default::default()
        };
        let owner = |pid| {
            (
                pid,
                Owner::Pod {
                    uid: format!("pod{pid}"),
                },
            )
        };
        let allocation = Allocation {
            pod_uid: "pod1".into(),
            seen: vec![observed(modes)],
            owners: [1, 2].map(owner).into(),
            ..Allocation::default()
        };
        allocation.other_user("GPU-b").unwrap()
    };
    assert_eq!(other(&[1, 3], false), None);
    assert_eq!(
        other(&[1, 2], false).unwrap(),
        "process 2 of another pod computes on it"
    );
    assert_eq!(other(&[], true).unwrap(), "MPS serves it");
}

#[test]
fn a_gpu_whose_processes_nvml_did_not_list_is_not_taken_to_be_unshared() {
    for seen in [Vec::new(), vec![observed(GpuModes::default())]] {
        let cause = Allocation {
            seen,
            ..Allocation::default()
        }
        .other_user("GPU-b")
        .unwrap_err();
        assert!(cause.code == Code::NVML_UNAVAILABLE && cause.fix.contains("allowShared"));
    }
    let cause = |code: Code| {
        let gpu = GpuReadiness {
            findings: vec![Finding::from(code).with_evidence("why")],
            ..GpuReadiness::default()
        };
        let cause = users_unknown("GPU-a", Some(&gpu));
        (cause.code, cause.evidence)
    };
    for code in [Code::NVML_UNAVAILABLE, Code::GPU_UNRESPONSIVE] {
        assert_eq!(cause(code.clone()), (code, "why".into()));
    }
}

#[test]
fn a_gpu_that_the_session_rules_out_or_that_is_shared_is_refused() {
    for (uuids, allow_shared, code) in [
        (&["GPU-b"], true, Some(Code::GPU_NOT_SELECTABLE)),
        (&["gpu-A"], false, Some(Code::GPU_SHARED)),
        (&["gpu-A"], true, None),
    ] {
        let allocation = Allocation {
            from_plugin: vec!["GPU-a::1".into()],
            known: vec![gpu("GPU-a", 0)],
            offered: vec!["GPU-a".into()],
            ..Allocation::default()
        };
        let grant = Grant {
            uuids: uuids.map(String::from).into(),
            allow_shared,
            ..Grant::default()
        };
        let checked = allocation.check(&allocation.resolve().unwrap(), &grant, 0, u64::MAX);
        assert_eq!(checked.err().map(|it| it.code), code);
    }
}

#[test]
fn a_mig_instance_of_the_pods_own_allows_a_trace_and_nothing_more() {
    let refused = Err(Code::GPU_SHARED);
    for (ids, trace_only, expected) in [
        (&["MIG-c"][..], true, Ok("MIG-c")),
        (&["MIG-c", "MIG-d"], true, Ok("GPU-b")),
        (&["nvidia1/gi0"], true, Ok("GPU-b")),
        (&["MIG-c"], false, refused.clone()),
        (&["MIG-c::1"], true, refused.clone()),
        (&["GPU-b"], true, refused),
    ] {
        // Another pod computes on the GPU.
        let modes = GpuModes {
            mig_devices: vec!["MIG-c".into(), "MIG-d".into()],
            compute_pids: Some([7].into()),
            ..Default::default()
        };
        let allocation = Allocation {
            from_plugin: ids.iter().map(|id| (*id).into()).collect(),
            known: vec![gpu("GPU-b", 1)],
            offered: vec!["GPU-b".into()],
            seen: vec![observed(modes)],
            owners: [(7, Owner::Pod { uid: "p".into() })].into(),
            ..Allocation::default()
        };
        let grant = Grant {
            trace_only,
            ..Grant::default()
        };
        let given = allocation.resolve().unwrap();
        let checked = allocation.check(&given, &grant, 0, u64::MAX);
        let device = checked.map(|()| given[0].device()).map_err(|it| it.code);
        assert_eq!(device, expected.map(String::from), "{ids:?}");
    }
}

fn gpu(uuid: &str, minor: u32) -> GpuReadiness {
    GpuReadiness {
        uuid: uuid.into(),
        minor: Some(minor),
        access: Some(Access::Perfmon),
        ..Default::default()
    }
}

#[test]
fn a_capability_inside_a_user_namespace_does_not_count() {
    let check = |in_namespace| check_capability(&gpu("GPU-a", 0), 0, 1 << 38, in_namespace);
    assert_eq!(check(false), Ok(()));
    assert_eq!(
        check(true).unwrap_err().code,
        Code::CAPABILITY_NOT_EFFECTIVE
    );
}
