# Prometheus rules for one cluster, scraped as the job "skidway".
groups:
  - name: skidway
    rules:
      # The other rules read the brokers' own metrics, and so fall silent when none answers.
      - alert: SkidwayClusterDown
        expr: absent(skidway_ready == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No broker is live, or none can be scraped.
      - alert: SkidwayLeaderlessPartitions
        expr: max(skidway_leaderless_partitions) > 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} partitions can be neither written nor read. Start the brokers that are down."
      - alert: SkidwayWritesRefused
        expr: sum(skidway_under_min_isr_partitions) > 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} partitions have too few replicas in sync to take acks=all."
      - alert: SkidwayNoController
        expr: max(skidway_has_controller) == 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: A majority of the voters is down, so no leader can be replaced.
      - alert: SkidwayBrokerDown
        expr: up{job="skidway"} == 0 or skidway_ready == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is not a live broker."
      - alert: SkidwayBrokerUnhealthy
        expr: skidway_unhealthy == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is unhealthy: {{ $labels.reason }}. Its /readyz says more."
      - alert: SkidwayUnderReplicatedPartitions
        expr: sum(skidway_under_replicated_partitions) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} partitions have a replica out of sync."
      - alert: SkidwayDamagedReplicas
        expr: skidway_damaged_replicas > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has damage that no other replica has repaired. See its log."
      - alert: SkidwayDiskFilling
        expr: skidway_disk_free_bytes / skidway_disk_total_bytes < 0.15
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is short of disk. Add space, or lower a topic's retention."
      - alert: SkidwayControllerUnstable
        expr: max(changes(skidway_raft_term[15m])) > 4
        labels: {severity: warning}
        annotations:
          summary: The controller keeps changing. Look for a starved CPU or a poor network.
      - alert: SkidwayBrokerOverloaded
        expr: histogram_quantile(0.99, rate(skidway_event_loop_delay_seconds_bucket[5m])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is slow to answer. A broker uses about one core: add brokers."
      # No transaction's timeout is longer than 15 minutes.
      - alert: SkidwayTransactionStuck
        expr: skidway_oldest_transaction_seconds > 960
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "A transaction holds up the readers of {{ $labels.instance }}. See `skidway transaction list`."
      - alert: SkidwayGroupFallingBehind
        expr: max by (group, topic) (skidway_group_lag_seconds) > 600 and on (group) skidway_group_members > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Group {{ $labels.group }} is more than ten minutes behind on {{ $labels.topic }}."
      # A group whose topics get no new records may just be done.
      - alert: SkidwayGroupHasNoMembers
        expr: >-
          max by (group, topic) (skidway_group_lag_records) > max by (group, topic) (skidway_group_lag_records offset 15m)
          and on (group) max by (group) (skidway_group_members) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Group {{ $labels.group }} has no live member, and its lag on {{ $labels.topic }} is growing."
      - alert: SkidwayMirrorIsSilent
        expr: max by (topic) (skidway_mirror_silent_seconds) > 300
        labels: {severity: warning}
        annotations:
          summary: "No mirror has reported on topic {{ $labels.topic }} for five minutes. Start it again, or promote the topic."
      - alert: SkidwayQueueFallingBehind
        expr: >-
          max by (queue) (skidway_queue_oldest_age_seconds) > 600
          and on (queue) max by (queue) (skidway_queue_records{state="ready"}) > 0
          and on (queue) max by (queue) (skidway_queue_paused) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Queue {{ $labels.queue }} is more than ten minutes behind. Add workers, or see `skidway queue describe`."
      - alert: SkidwayQueueHasNewDeadLetters
        expr: >-
          max by (queue) (skidway_queue_dead_records)
          > min by (queue) (min_over_time(skidway_queue_dead_records[15m]))
        labels: {severity: warning}
        annotations:
          summary: "Records of queue {{ $labels.queue }} have died. Read its dead letters, mend the cause, and redrive them."
      - alert: SkidwayQueueIsStuck
        expr: max by (queue) (skidway_queue_stopped_partitions + skidway_queue_dead_letters_blocked) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Queue {{ $labels.queue }} cannot take new records or write dead letters. `skidway queue describe` says why."
      - alert: SkidwayQueueLostRecords
        expr: >-
          max by (queue) (skidway_queue_removed_records)
          > min by (queue) (min_over_time(skidway_queue_removed_records[15m]))
        labels: {severity: critical}
        annotations:
          summary: "Records were deleted before queue {{ $labels.queue }} had finished them. Raise its topics' retention."
