title: Events of agsh are lost
id: d3b24b11-c06c-559f-b4f6-f44a4391db82
name: agsh_lost_events
status: stable
description: Decisions were not logged, or events did not reach a reader. A run can flood the log to hide what it does next.
logsource:
  product: agsh
detection:
  selection:
    metadata.event_code:
      - events_lost
      - events_missed
      - export_rejected
      - hooks_unreliable
      - unclean_stop
  condition: selection
falsepositives:
  - A very large build while the services restart
level: medium
