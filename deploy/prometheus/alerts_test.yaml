# promtool test rules alerts_test.yaml
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - { series: 'ringway_proxy_requests_total{pnode="a",status="5xx"}', values: 0+0x10 0+10x20 }
      - { series: 'ringway_proxy_requests_total{pnode="a",status="2xx"}', values: 0+100x31 }
    alert_rule_test:
      - { alertname: RingwayErrors, eval_time: 8m, exp_alerts: [] }
      - alertname: RingwayErrors
        eval_time: 25m
        exp_alerts:
          - exp_labels: { pnode: a, severity: page }
            exp_annotations: { summary: "More than 1% of requests for pnode a fail" }
  - interval: 1m
    input_series:
      - { series: 'ringway_control_oldest_read_only_seconds{ring="r"}', values: 1x10 60x20 }
    alert_rule_test:
      - { alertname: RingwayVnodeStuckReadOnly, eval_time: 8m, exp_alerts: [] }
      - alertname: RingwayVnodeStuckReadOnly
        eval_time: 25m
        exp_alerts:
          - exp_labels: { ring: r, severity: page }
            exp_annotations: { summary: "A move has kept vnodes of ring r read-only, and their writes fail" }
  - interval: 1m
    input_series:
      - { series: 'ringway_control_pnode_unwell{ring="r",pnode="a"}', values: _x10 1x20 }
    alert_rule_test:
      - { alertname: RingwayPnodeUnwell, eval_time: 8m, exp_alerts: [] }
      - alertname: RingwayPnodeUnwell
        eval_time: 25m
        exp_alerts:
          - exp_labels: { ring: r, pnode: a, severity: page }
            exp_annotations: { summary: "Pnode a is down, restored or at odds with the ring; run ringway status" }
  - interval: 1m
    input_series:
      - { series: 'ringway_control_ring_halted{ring="r"}', values: 0x10 1x20 }
    alert_rule_test:
      - { alertname: RingwayRingHalted, eval_time: 8m, exp_alerts: [] }
      - alertname: RingwayRingHalted
        eval_time: 25m
        exp_alerts:
          - exp_labels: { ring: r, severity: page }
            exp_annotations: { summary: "Control's database was restored; run ringway ring recover for r" }
  - interval: 1m
    input_series:
      - { series: 'ringway_control_primary{group="g"}', values: 1x10 0x20 }
    alert_rule_test:
      - { alertname: RingwayNoPrimary, eval_time: 8m, exp_alerts: [] }
      - alertname: RingwayNoPrimary
        eval_time: 25m
        exp_alerts:
          - exp_labels: { group: g, severity: page }
            exp_annotations: { summary: "No manager is primary, so operations are not being assigned" }
  - interval: 1m
    input_series:
      - { series: 'ringway_control_operations{ring="r",state="held"}', values: 0x10 1x20 }
    alert_rule_test:
      - { alertname: RingwayOperationHeld, eval_time: 8m, exp_alerts: [] }
      - alertname: RingwayOperationHeld
        eval_time: 25m
        exp_alerts:
          - exp_labels: { ring: r, severity: ticket }
            exp_annotations: { summary: "An operation on ring r needs a person; run ringway status" }
  - interval: 1m
    input_series:
      - { series: 'ringway_control_last_progress_age_seconds{ring="r"}', values: 0+60x31 }
    alert_rule_test:
      - { alertname: RingwayOperationStalled, eval_time: 8m, exp_alerts: [] }
      - alertname: RingwayOperationStalled
        eval_time: 25m
        exp_alerts:
          - exp_labels: { ring: r, severity: ticket }
            exp_annotations: { summary: "An operation on ring r has made no progress for 15 minutes" }
  - interval: 1m
    input_series:
      - { series: 'ringway_proxy_last_poll_age_seconds{ring="r"}', values: 2x10 60+60x20 }
    alert_rule_test:
      - { alertname: RingwayProxyCutOff, eval_time: 8m, exp_alerts: [] }
      - alertname: RingwayProxyCutOff
        eval_time: 25m
        exp_alerts:
          - exp_labels: { ring: r, severity: ticket }
            exp_annotations: { summary: "A proxy of ring r cannot reach control" }
  - interval: 1m
    input_series:
      - { series: 'ringway_shard_replaced_queue_age_seconds{instance="a"}', values: 100x10 90000x20 }
    alert_rule_test:
      - { alertname: RingwayReplacedQueueOld, eval_time: 8m, exp_alerts: [] }
      - alertname: RingwayReplacedQueueOld
        eval_time: 25m
        exp_alerts:
          - exp_labels: { instance: a, severity: ticket }
            exp_annotations: { summary: "Replaced documents have waited a day, so their blobs are not being freed" }
  - interval: 1m
    input_series:
      - { series: ringway_unusable_credential_files, values: 0x10 1x20 }
    alert_rule_test:
      - { alertname: RingwayCredentialsNotReloaded, eval_time: 8m, exp_alerts: [] }
      - alertname: RingwayCredentialsNotReloaded
        eval_time: 25m
        exp_alerts:
          - exp_labels: { severity: ticket }
            exp_annotations:
              summary: "A process refused a new token file or certificate, and still uses the old one; see its log"
