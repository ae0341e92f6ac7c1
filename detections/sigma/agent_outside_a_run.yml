title: An agent is started outside a run
id: 14438680-acc9-5f93-adb4-a7920200884e
name: agsh_agent_outside_a_run
status: stable
description: A program that `[require]` names in host.toml was started with no sandbox of the default tier, or was refused.
logsource:
  product: agsh
detection:
  selection:
    metadata.event_code: exec_outside
  condition: selection
falsepositives:
  - An installer that runs the program to check its version
level: high
