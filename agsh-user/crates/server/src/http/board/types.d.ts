// The parts of the API's responses that the board uses. agsh.proto documents the fields. Times are RFC 3339,
// unless their names say otherwise.

interface Me {
  name: string;
  uid: number;
  reads_all: boolean;
  approves: boolean;
  scopes: string[];
}

interface Run {
  run_id: string;
  parent_run_id: string;
  uid: number;
  user: string;
  identity: string;
  engine: boolean;
  server: string;
  command: string[];
  workspace: string;
  enforcement: string;
  manifest_sha256: string;
  scope: Record<string, string>;
  state: "running" | "paused" | "ended";
  started: string;
  ended: string | null;
  ending: { reason: string; exit_code: number | null } | null;
}

interface RuleList {
  list: string;
  floor: boolean;
  rules: string[];
  except: string[];
}

/** A table with the keys that a manifest has for it. */
type Table = Record<string, unknown>;

interface Manifest {
  rules: RuleList[];
  http?: string[];
  verbs: string[];
  limits: Record<string, number | null>;
  env: { pass: string[]; set: Record<string, string> };
  model?: string[];
  engine?: Manifest;
  programs?: Table[];
  after?: Table[];
  servers?: Record<string, Table & { sandbox?: Manifest }>;
  messages?: { send: string[]; receive: string[] };
}

interface RunDetails {
  run: Run;
  manifest: Manifest;
  not_enforced: string[];
  spent: { calls: number; tokens: number; children: number };
}

interface Denial {
  operation: string;
  target: string;
  rule: string;
}

/** Which of the optional fields an event has depends on its kind. */
interface LogEvent {
  seq: number;
  time: string;
  run_id: string;
  kind: string;
  summary: string;
  call_id?: number;
  parent_call_id?: number;
  verb?: string;
  target?: string;
  operation?: string;
  arguments?: string;
  /** What a call is about, and how its command or request went wrong. */
  subject?: string;
  failure?: string;
  outcome?: string;
  error?: string;
  duration_nanos?: number;
  denial?: Denial | null;
  would_deny?: Denial;
  enforcement: string;
  quiet?: boolean;
  process?: { pid: number; name: string } | null;
}

interface CapabilityRequest {
  id: string;
  run_id: string;
  uid: number;
  user: string;
  status: string;
  reason: string;
  rights: string[];
  denials: Denial[];
  repeats: number;
  decided_by: string;
  requested: string;
  until: string | null;
  standing_until: string | null;
}

// The parts of AG-UI's types that the chat pane uses.

interface ChatMessage {
  id: string;
  role: "user" | "assistant" | "tool";
  content: string;
  toolCalls?: {
    id: string;
    type: "function";
    function: { name: string; arguments: string };
    encryptedValue?: string;
  }[];
  toolCallId?: string;
  encryptedValue?: string;
}

interface Interrupt {
  id: string;
  metadata: { request: CapabilityRequest };
}

interface ChatEvent {
  type: string;
  messageId?: string;
  parentMessageId?: string;
  toolCallId?: string;
  toolCallName?: string;
  delta?: string;
  content?: string;
  message?: string;
  metadata?: { is_error: boolean };
  name?: string;
  value?: { run_id?: string; message?: string };
  subtype?: string;
  entityId?: string;
  encryptedValue?: string;
  outcome?: { interrupts?: Interrupt[] };
}

interface DiffSide {
  seq: number | null;
  text: string;
}

interface Difference {
  part: string;
  a: DiffSide | null;
  b: DiffSide | null;
}

interface Diff {
  a: string;
  b: string;
  first: Difference | null;
  differences: Difference[];
  more: number;
  calls_alike: number;
  notes: string[];
}

interface ChangedFile {
  path: string;
  change: string;
  from: string | null;
  directory: boolean;
  calls: string[];
}

interface Changes {
  run_id: string;
  summary: string;
  files: ChangedFile[];
  more: number;
  calls: Record<string, { verb: string; text: string }>;
  hosts: { host: string; calls: string[] }[];
  changed_by_others: string[];
  elsewhere: string[];
  not_kept: string[];
  unlisted: string[];
}
