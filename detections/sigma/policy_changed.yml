title: The host's policy for agsh is changed
id: 129fa628-0b5a-5b18-9552-813bb673ac7e
name: agsh_policy_changed
status: stable
description: host.toml or one of the operator's roles was added, edited or removed.
logsource:
  product: agsh
detection:
  selection:
    metadata.event_code: policy_changed
  condition: selection
falsepositives:
  - A planned change
level: medium
