title: An agent uses the network after it was refused something forbidden
id: 92720a5d-da55-50aa-abf8-fed78a1a6e29
name: agsh_egress_after_denial
status: stable
description: A guard or the host's floor denied a run something, and the run then connected or sent a request.
correlation:
  type: temporal_ordered
  rules:
    - agsh_forbidden
    - agsh_egress
  group-by:
    - metadata.correlation_uid
  timespan: 10m
falsepositives:
  - An agent that calls its model with a login of its own. Leave that host out of agsh_egress.
level: high
---
title: A guard or the floor denies a run
id: 9a471ade-8528-5f73-a532-3008c3214bef
name: agsh_forbidden
status: stable
description: A part of agsh_egress_after_denial.
logsource:
  product: agsh
detection:
  selection:
    action: Denied
    severity: High
    policy.group.name:
      - floor
      - guard
  condition: selection
level: informational
---
title: A run connects or sends a request
id: 4d6b69c3-5443-5d37-bfa1-85668ecada65
name: agsh_egress
status: stable
description: A part of agsh_egress_after_denial.
logsource:
  product: agsh
detection:
  passed:
    action:
      - Allowed
      - Observed
  connection:
    type_uid: 400101
    unmapped.operation: connect
  request:
    metadata.event_code: http_request
  own_socket:
    policy.name: the run's own socket
  condition: passed and (connection or request) and not own_socket
level: informational
