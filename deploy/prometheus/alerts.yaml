groups:
  - name: ringway
    rules:
      - alert: RingwayErrors
        expr: sum by (pnode) (rate(ringway_proxy_requests_total{status="5xx"}[5m])) / sum by (pnode) (rate(ringway_proxy_requests_total[5m])) > 0.01
        for: 2m
        labels: { severity: page }
        annotations:
          summary: "More than 1% of requests for pnode {{ $labels.pnode }} fail"
      - alert: RingwayVnodeStuckReadOnly
        expr: max by (ring) (ringway_control_oldest_read_only_seconds) > 10
        labels: { severity: page }
        annotations:
          summary: "A move has kept vnodes of ring {{ $labels.ring }} read-only, and their writes fail"
      - alert: RingwayPnodeUnwell
        expr: max by (ring, pnode) (ringway_control_pnode_unwell) > 0
        for: 1m
        labels: { severity: page }
        annotations:
          summary: "Pnode {{ $labels.pnode }} is down, restored or at odds with the ring; run ringway status"
      - alert: RingwayRingHalted
        expr: max by (ring) (ringway_control_ring_halted) > 0
        labels: { severity: page }
        annotations:
          summary: "Control's database was restored; run ringway ring recover for {{ $labels.ring }}"
      - alert: RingwayNoPrimary
        expr: max by (group) (ringway_control_primary) < 1 or absent(ringway_control_primary)
        for: 1m
        labels: { severity: page }
        annotations:
          summary: "No manager is primary, so operations are not being assigned"
      - alert: RingwayOperationHeld
        expr: max by (ring) (ringway_control_operations{state="held"}) > 0
        for: 1m
        labels: { severity: ticket }
        annotations:
          summary: "An operation on ring {{ $labels.ring }} needs a person; run ringway status"
      - alert: RingwayOperationStalled
        expr: max by (ring) (ringway_control_last_progress_age_seconds) > 900
        labels: { severity: ticket }
        annotations:
          summary: "An operation on ring {{ $labels.ring }} has made no progress for 15 minutes"
      - alert: RingwayProxyCutOff
        expr: ringway_proxy_last_poll_age_seconds > 30
        for: 1m
        labels: { severity: ticket }
        annotations:
          summary: "A proxy of ring {{ $labels.ring }} cannot reach control"
      - alert: RingwayReplacedQueueOld
        expr: ringway_shard_replaced_queue_age_seconds > 86400
        for: 5m
        labels: { severity: ticket }
        annotations:
          summary: "Replaced documents have waited a day, so their blobs are not being freed"
      - alert: RingwayCredentialsNotReloaded
        expr: ringway_unusable_credential_files > 0
        for: 1m
        labels: { severity: ticket }
        annotations:
          summary: "A process refused a new token file or certificate, and still uses the old one; see its log"
