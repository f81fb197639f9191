# SPDX-License-Identifier: GPL-2.0
# Run with `promtool test rules monitoring/alerts_test.yml`.
rule_files: [alerts.yml]
evaluation_interval: 30s

tests:
  - name: a peer is down only while traffic waits, and not for a reconnect
    interval: 30s
    input_series:
      - {series: 'rds_connection_up{instance="h",local="l",remote="dead",tos="0"}', values: 1 1 0x5 1x3}
      - {series: 'rds_connection_waiting{instance="h",local="l",remote="dead",tos="0"}', values: 1x11}
      - {series: 'rds_connection_up{instance="h",local="l",remote="dead",tos="4"}', values: 0x11}
      - {series: 'rds_connection_waiting{instance="h",local="l",remote="dead",tos="4"}', values: 0x11}
      - {series: 'rds_connection_up{instance="h",local="l",remote="brief",tos="0"}', values: 1 1 1 1 0 1x6}
      - {series: 'rds_connection_waiting{instance="h",local="l",remote="brief",tos="0"}', values: 1x11}
    alert_rule_test:
      - {eval_time: 90s, alertname: RdsPeerDown}
      - eval_time: 2m
        alertname: RdsPeerDown
        exp_alerts:
          - exp_labels: {severity: critical, instance: h, local: l, remote: dead, tos: "0"}
            exp_annotations:
              summary: l cannot reach dead, and messages are waiting
              description: Run `rdsctl health` on h for the reason.
      - {eval_time: 4m, alertname: RdsPeerDown}

  - name: five drops are flapping, and four, old ones or a reload are not
    interval: 30s
    input_series:
      - {series: 'rds_connection_drops_total{instance="h",local="l",remote="five",tos="0"}', values: 0x20 1+1x4 5x30}
      - {series: 'rds_connection_drops_total{instance="h",local="l",remote="four",tos="0"}', values: 0x20 1+1x3 4x31}
      - {series: 'rds_connection_drops_total{instance="h",local="l",remote="reloaded",tos="0"}', values: 90x20 0x35}
    alert_rule_test:
      - {eval_time: 12m, alertname: RdsPeerFlapping}
      - eval_time: 13m
        alertname: RdsPeerFlapping
        exp_alerts:
          - exp_labels: {severity: warning, instance: h, local: l, remote: five, tos: "0"}
            exp_annotations:
              summary: The connection from l to five keeps dropping
              description: Run `rdsctl conns` on h and on the peer for the reasons.
      - {eval_time: 23m, alertname: RdsPeerFlapping}

  - name: a limit is nearly used up from four fifths, unless it is 0 or the connect slots
    interval: 1m
    input_series:
      - {series: 'rds_limit_used{instance="h",limit="mr_1m_pool",device="rxe0"}', values: 80x6 10}
      - {series: 'rds_limit_size{instance="h",limit="mr_1m_pool",device="rxe0"}', values: 100x7}
      - {series: 'rds_limit_used{instance="h",limit="mr_1m_pool",device="rxe1"}', values: 79x7}
      - {series: 'rds_limit_size{instance="h",limit="mr_1m_pool",device="rxe1"}', values: 100x7}
      - {series: 'rds_limit_used{instance="h",limit="connect_slots"}', values: 4x7}
      - {series: 'rds_limit_size{instance="h",limit="connect_slots"}', values: 4x7}
      - {series: 'rds_limit_used{instance="h",limit="recv_memory"}', values: 1x7}
      - {series: 'rds_limit_size{instance="h",limit="recv_memory"}', values: 0x7}
      - {series: 'sdp_limit_used{instance="h",limit="connections"}', values: 9x7}
      - {series: 'sdp_limit_size{instance="h",limit="connections"}', values: 10x7}
      - {series: 'sdp_limit_used{instance="h",limit="send_memory"}', values: 7x7}
      - {series: 'sdp_limit_size{instance="h",limit="send_memory"}', values: 10x7}
    alert_rule_test:
      - {eval_time: 4m, alertname: RdsLimitNearlyUsedUp}
      - eval_time: 5m
        alertname: RdsLimitNearlyUsedUp
        exp_alerts:
          - exp_labels: {severity: warning, instance: h, limit: mr_1m_pool, device: rxe0}
            exp_annotations:
              summary: RDS uses 80% of mr_1m_pool
              description: Run `rdsctl status` on h for the sizes.
      - {eval_time: 7m, alertname: RdsLimitNearlyUsedUp}
      - {eval_time: 4m, alertname: SdpLimitNearlyUsedUp}
      - eval_time: 5m
        alertname: SdpLimitNearlyUsedUp
        exp_alerts:
          - exp_labels: {severity: warning, instance: h, limit: connections}
            exp_annotations:
              summary: SDP uses 90% of connections
              description: Run `rdsctl status` on h for the sizes.

  - name: the C module or none is the wrong one, but not during a switch
    interval: 1m
    input_series:
      - {series: 'rds_module_info{instance="ours",module="rust",build="1"}', values: 1x6}
      - {series: 'rds_module_info{instance="skipped",module="c"}', values: 1x6}
      - {series: 'rds_module_info{instance="empty",module="none"}', values: 1x6}
      - {series: 'rds_module_info{instance="switched",module="none"}', values: 1 stale}
    alert_rule_test:
      - {eval_time: 30s, alertname: RdsWrongModule}
      - eval_time: 5m
        alertname: RdsWrongModule
        exp_alerts:
          - exp_labels: {severity: warning, instance: skipped, module: c}
            exp_annotations:
              summary: "The Rust module does not serve RDS: rds_rdma is c"
              description: Run `rdsctl status --require rust` on skipped for the cause.
          - exp_labels: {severity: warning, instance: empty, module: none}
            exp_annotations:
              summary: "The Rust module does not serve RDS: rds_rdma is none"
              description: Run `rdsctl status --require rust` on empty for the cause.
