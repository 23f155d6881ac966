# For `promtool test rules`. Samples are a minute apart, and the clock starts at 0.
rule_files: [../../../charts/gpuprof/files/alerts.yaml]
evaluation_interval: 1m

tests:
  - name: an enabled node with no usable GPU alerts with its cause, outside a hold, and clears
    interval: 1m
    input_series:
      - {series: 'gpuprof_node_cause{node="a", code="CountersHeld", pod="p"}', values: 1x9 stale}
      - {series: 'gpuprof_node_enabled{node="a", pod="p"}', values: 1x20}
      - {series: 'gpuprof_hold_active{node="a", pod="p"}', values: 0x20}
      - {series: 'gpuprof_node_cause{node="not-enabled", code="CountersHeld"}', values: 1x20}
      - {series: 'gpuprof_node_enabled{node="not-enabled"}', values: 0x20}
      - {series: 'gpuprof_node_cause{node="held", code="CountersHeld"}', values: 1x20}
      - {series: 'gpuprof_node_enabled{node="held"}', values: 1x20}
      - {series: 'gpuprof_hold_active{node="held"}', values: 1x20}
      - {series: 'gpuprof_node_enabled{node="healthy"}', values: 1x20}
    alert_rule_test:
      - {alertname: GpuProfilerUnavailable, eval_time: 4m}
      - alertname: GpuProfilerUnavailable
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, node: a, code: CountersHeld}
            exp_annotations:
              summary: No GPU on a profiling node can be profiled.
              description: No GPU on a can be profiled, because of CountersHeld. `gpuprof nodes a` shows the evidence and the fix.
              runbook: docs/alerts.md#gpuprofilerunavailable
      - {alertname: GpuProfilerUnavailable, eval_time: 10m}

  - name: a hold that runs to its deadline only informs, until two minutes after it
    interval: 1m
    input_series:
      - {series: 'gpuprof_operator_leader', values: 1x40}
      - {series: 'gpuprof_agent_ready{node="a"}', values: 1x40}
      - {series: 'gpuprof_hold_active{node="a"}', values: 0 1x31 0x7}
      - {series: 'gpuprof_hold_deadline_timestamp_seconds{node="a"}', values: _ 1860x31 stale}
      - {series: 'gpuprof_collector_paused{node="a", collector="dcgm-exporter"}', values: 0 1x31 0x7}
      - {series: 'gpuprof_probe_timestamp_seconds{node="a"}', values: 0x32 1980+60x7}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 0m}
      - expr: ALERTS{alertstate="firing"}
        eval_time: 1m
        exp_samples: &informing
          - {labels: 'ALERTS{alertname="GpuProfilingInProgress", alertstate="firing", severity="info", node="a"}', value: 1}
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 33m, exp_samples: *informing}
      - {expr: ALERTS, eval_time: 35m}
      - {expr: 'count_over_time(ALERTS{alertstate="firing", severity!="info"}[40m])', eval_time: 40m}

  - name: the agent alone or the operator alone reports an overdue pause, and both give one alert
    interval: 1m
    input_series:
      - {series: 'gpuprof_hold_deadline_timestamp_seconds{node="agent"}', values: 120x20}
      - {series: 'gpuprof_collector_paused{node="agent", collector="x"}', values: 1x20}
      - {series: 'gpuprof_hold_active{node="agent"}', values: 1x20}
      - {series: 'gpuprof_hold_overdue{node="operator"}', values: 0x2 1x17}
      - {series: 'gpuprof_hold_overdue{node="both"}', values: 0x2 1x17}
      - {series: 'gpuprof_hold_deadline_timestamp_seconds{node="both"}', values: 120x20}
      - {series: 'gpuprof_collector_paused{node="both", collector="x"}', values: 1x20}
      - {series: 'gpuprof_collector_paused{node="both", collector="y"}', values: 1x20}
      - {series: 'gpuprof_hold_deadline_timestamp_seconds{node="resumed"}', values: 120x20}
      - {series: 'gpuprof_collector_paused{node="resumed", collector="x"}', values: 1x2 0x17}
    promql_expr_test:
      - expr: sum by (alertname, node) (ALERTS{alertstate="firing", node!=""})
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="GpuProfilingInProgress", node="agent"}', value: 1}
      - expr: sum by (alertname, node) (ALERTS{alertstate="firing", node!=""})
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="GpuCollectorPausedTooLong", node="agent"}', value: 1}
          - {labels: '{alertname="GpuCollectorPausedTooLong", node="operator"}', value: 1}
          - {labels: '{alertname="GpuCollectorPausedTooLong", node="both"}', value: 1}

  - name: a failed restore names the collector, ends the inhibition and clears
    interval: 1m
    input_series:
      - {series: 'gpuprof_operator_leader', values: 1x10}
      - {series: 'gpuprof_hold_active{node="a"}', values: 1x2 0x7}
      - {series: 'gpuprof_collector_not_restored{node="a", collector="x"}', values: 0x2 1x4 0x2}
      - {series: 'gpuprof_collector_not_restored{node="a", collector="y"}', values: 0x10}
    promql_expr_test:
      - expr: ALERTS
        eval_time: 4m
        exp_samples:
          - {labels: 'ALERTS{alertname="GpuCollectorNotRestored", alertstate="firing", severity="critical", node="a", collector="x"}', value: 1}
      - {expr: ALERTS, eval_time: 8m}

  - name: a dead or stuck agent alerts, and a restart does not
    interval: 1m
    input_series:
      - {series: 'gpuprof_agent_ready{node="dead"}', values: 0x30}
      - {series: 'gpuprof_agent_ready{node="restarted"}', values: 0x5 1x24}
      - {series: 'gpuprof_probe_timestamp_seconds{node="restarted"}', values: 0+60x30}
      - {series: 'gpuprof_agent_ready{node="stuck"}', values: 1x30}
      - {series: 'gpuprof_probe_timestamp_seconds{node="stuck"}', values: 0x30}
    promql_expr_test:
      - {expr: 'ALERTS{alertname="GpuprofAgentDown", alertstate="firing"}', eval_time: 9m}
      - expr: sum by (node) (ALERTS{alertname="GpuprofAgentDown", alertstate="firing"})
        eval_time: 21m
        exp_samples:
          - {labels: '{node="dead"}', value: 1}
          - {labels: '{node="stuck"}', value: 1}

  - name: a change of leader is quiet, but standbys alone or no series at all alert
    interval: 1m
    input_series:
      - {series: 'gpuprof_operator_leader{pod="a"}', values: 1x4 stale}
      - {series: 'gpuprof_operator_leader{pod="b"}', values: 0x6 1x7 0x9 stale}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[19m])', eval_time: 19m}
      - expr: ALERTS
        eval_time: 20m
        exp_samples: &down
          - {labels: 'ALERTS{alertname="GpuprofOperatorDown", alertstate="firing", severity="warning"}', value: 1}
      - {expr: ALERTS, eval_time: 40m, exp_samples: *down}

  - name: a store that stays behind alerts, and a large upload does not
    interval: 1m
    input_series:
      - {series: gpuprof_operator_leader, values: 1x80}
      - {series: gpuprof_store_backlog, values: 1x20 0x5 2x50}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[50m])', eval_time: 50m}
      - expr: ALERTS
        eval_time: 60m
        exp_samples:
          - {labels: 'ALERTS{alertname="GpuprofStoreBehind", alertstate="firing", severity="warning"}', value: 1}
