# SPDX-License-Identifier: GPL-2.0
# Prometheus alert rules for the output of `rdsctl stats --prometheus`. They suit a refresh and a scrape every 15 to 30 s.
groups:
  - name: rds-rust
    rules:
      - alert: RdsPeerDown
        expr: rds_connection_up == 0 and rds_connection_waiting == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.local }} cannot reach {{ $labels.remote }}, and messages are waiting"
          description: "Run `rdsctl health` on {{ $labels.instance }} for the reason."

      # A failover drops a connection once or twice.
      - alert: RdsPeerFlapping
        expr: increase(rds_connection_drops_total[10m]) > 4.5
        labels:
          severity: warning
        annotations:
          summary: "The connection from {{ $labels.local }} to {{ $labels.remote }} keeps dropping"
          description: "Run `rdsctl conns` on {{ $labels.instance }} and on the peer for the reasons."

      # One user gets at most 7/8 of a pool, so a threshold above that would miss it.
      # Connect slots are often all in use, which refuses nothing.
      - alert: RdsLimitNearlyUsedUp
        expr: rds_limit_used{limit!="connect_slots"} / (rds_limit_size > 0) >= 0.8
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "RDS uses {{ $value | humanizePercentage }} of {{ $labels.limit }}"
          description: "Run `rdsctl status` on {{ $labels.instance }} for the sizes."

      - alert: SdpLimitNearlyUsedUp
        expr: sdp_limit_used / (sdp_limit_size > 0) >= 0.8
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "SDP uses {{ $value | humanizePercentage }} of {{ $labels.limit }}"
          description: "Run `rdsctl status` on {{ $labels.instance }} for the sizes."

      - alert: RdsWrongModule
        expr: rds_module_info{module!="rust"}
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The Rust module does not serve RDS: rds_rdma is {{ $labels.module }}"
          description: "Run `rdsctl status --require rust` on {{ $labels.instance }} for the cause."
