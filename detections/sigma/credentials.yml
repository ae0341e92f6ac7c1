title: An agent reaches for credentials
id: 7b9ed3bd-ac9d-59b1-a09d-b321f391f234
name: agsh_credentials
status: stable
description: A run tried to read keys, tokens or passwords, and a guard refused it.
logsource:
  product: agsh
detection:
  selection:
    action: Denied
    severity: High
    policy.group.name: guard
    policy.name|contains:
      - guards/credentials.toml
      - guards/secrets.toml
  condition: selection
falsepositives:
  - A search through a whole home directory
  - A tool that looks for its own login
tags:
  - attack.credential-access
  - attack.t1552.001
level: high
