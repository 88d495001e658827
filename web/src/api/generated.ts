// Generated from the gateway's structs by `npm run generate`. Do not edit.

export const NodeFlag = {
  backward: 1,
  hasNote: 2,
  weight: 4,
  feed: 8,
  differentiated: 16,
  trained: 32,
} as const;

export const PolicyFlag = { watchable: 1, watched: 2, breakpoint: 4, health: 8 } as const;

export const HealthFlag = { nan: 1, negInf: 2, posInf: 4, observed: 8 } as const;

export type Health = ArrayLike<number>;
export type Command =
  | AddRulesCommand
  | AddConditionCommand
  | RemoveConditionCommand
  | StepCommand
  | ResumeCommand
  | PauseCommand
  | DetachCommand
  | HealthOnlyCommand;
export type Drawing =
  AbsentDrawing | NumberDrawing | LineDrawing | ImageDrawing | HistogramDrawing | GridDrawing | HealthDrawing;
export type LiveMessage = ViewerState | Committed;

export interface ViewRoutes {
  recordings: {
    request: RecordingRequest;
    response: RecordingInfo[];
  };
  frame: {
    request: FrameRequest;
    response: FrameResponse;
  };
  graph: {
    request: RecordingRequest;
    response: GraphColumns;
  };
  policy_flags: {
    request: PolicyFlagsRequest;
    response: Uint8Array;
  };
  matches: {
    request: NodeFilterRequest;
    response: Int32Array;
  };
  members: {
    request: MembershipRequest;
    response: Uint8Array;
  };
  missing: {
    request: NodeFilterRequest;
    response: MissingNodes;
  };
  config: {
    request: RecordingRequest;
    response: string;
  };
  node: {
    request: NodeRequest;
    response: NodeDetails;
  };
  source: {
    request: SourceRequest;
    response: SourceText;
  };
  statistics: {
    request: StatisticsRequest;
    response: [string, ScopeStatistics][];
  };
  series: {
    request: SeriesRequest;
    response: ReportedSeries[];
  };
  card: {
    request: CardRequest;
    response: CardResponse;
  };
  npy: {
    request: SelectionRequest;
    response: Blob;
  };
  previews: {
    request: PreviewsRequest;
    response: Preview[];
  };
  first_nonfinite: {
    request: EntryRequest;
    response: FirstNonFinite | null;
  };
  seek: {
    request: SeekRequest;
    response: number | null;
  };
  explain: {
    request: RecordingRequest;
    response: ExplainResponse;
  };
  diff: {
    request: DiffRequest;
    response: Comparison;
  };
}
export interface RecordingRequest {
  recording?: string | null;
}
export interface RecordingInfo {
  id: string;
  label: string;
  client: string;
  started: number;
  status: string;
  rank: number | null;
  runs: number;
  rows: number;
  version: number;
}
export interface FrameRequest {
  run?: number | null;
  row?: number | null;
  watch_offset?: number;
  recording?: string | null;
}
export interface FrameResponse {
  recording: RecordingInfo;
  notices: NoticeInfo[];
  exception_count: number;
  modified_sources: string[];
  graph_version: string;
  run: number;
  row: number;
  current: number;
  kind: number;
  kinds: RunKindCount[];
  strip: RunStrip;
  new_watches: NewWatches;
  snapshot: WatchColumns;
  reports: ReportedValue[];
}
export interface NoticeInfo {
  code: string;
  text: string;
  count: number;
}
export interface RunKindCount {
  kind: RunKind;
  count: number;
}
export interface RunKind {
  graphs: string[];
  feeds: string[];
  fetches: string[];
  targets: string[];
  devices: string[];
  phase: string;
}
export interface RunStrip {
  runs_per_bin: number;
  flags: Uint8Array;
}
export interface NewWatches {
  tensors: string[];
  devices: Labels;
  debug_ops: Labels;
}
export interface Labels {
  names: string[];
  indexes: Int32Array;
}
export interface WatchColumns {
  row: Float64Array;
  run: Int32Array;
  count: Float64Array;
  health: Float64Array;
  form: Int32Array;
  forms: EntryFormat[];
}
export interface EntryFormat {
  dtype: string;
  shape: number[];
  absent: string;
  inferred: boolean;
}
export interface ReportedValue {
  scope: string;
  name: string;
  run: number;
  value: number;
}
export interface GraphColumns {
  version: string;
  names: string[];
  ops: Labels;
  devices: Labels;
  scopes: Labels;
  flags: Uint8Array;
  input_starts: Int32Array;
  input_nodes: Int32Array;
  files: string[];
}
export interface PolicyFlagsRequest {
  rules?: Rule[] | null;
  recording?: string | null;
}
export interface Rule {
  select: Selector;
  keep?: "health" | "nothing" | "values" | null;
  pause?: boolean | null;
  recording?: string | null;
}
export interface Selector {
  by: "op" | "pattern" | "scope" | "tensor";
  texts: string[];
}
export interface NodeFilterRequest {
  pattern?: string;
  by?: string;
  recording?: string | null;
}
export interface MembershipRequest {
  graphs?: string[];
  recording?: string | null;
}
export interface MissingNodes {
  count: number;
  first: string[];
}
export interface NodeRequest {
  name?: string;
  graphs?: string[];
  recording?: string | null;
}
export interface NodeDetails {
  name: string;
  op: string | null;
  device: string;
  role: "feed" | "gradient" | "op" | "update" | "weight";
  note: string | null;
  optimized: boolean;
  weight: string | null;
  forward: string | null;
  backward: string[];
  inputs: string[];
  control_inputs: string[];
  consumers: string[];
  line: StackFrame | null;
  library_frame: StackFrame | null;
  stack: StackFrame[];
}
export interface StackFrame {
  file: string;
  line: number;
  function: string;
  user: boolean;
  text: string;
}
export interface SourceRequest {
  path?: string;
  recording?: string | null;
}
export interface SourceText {
  path: string;
  lines: string[] | null;
  nodes: {
    [k: string]: string[];
  };
}
export interface StatisticsRequest {
  run?: number | null;
  row?: number | null;
  scopes?: string[];
  recording?: string | null;
}
export interface ScopeStatistics {
  weight?: Health | null;
  activation?: Health | null;
  gradient?: Health | null;
}
export interface SeriesRequest {
  scope?: string;
  recording?: string | null;
}
export interface ReportedSeries {
  name: string;
  blocks: Blocks;
}
export interface Blocks {
  axes: Axis[];
  low: Float64Array;
  high: Float64Array;
  flags: Uint8Array;
  texts: string[] | null;
}
export interface Axis {
  source: number | "entry" | "new" | "run";
  step: number;
  first: Float64Array;
  last: Float64Array;
  rows: Float64Array | null;
}
export interface CardRequest {
  recording?: string | null;
  row: number;
  time?: string;
  slice?: string;
  view?: string;
  width?: number;
  height?: number;
  axes?: string;
  at?: string;
  top?: number | null;
  left?: number | null;
  subtract_recording?: string;
  subtract_row?: number | null;
}
export interface CardResponse {
  dtype: string;
  fixed: (number | null)[];
  notes: string[];
  drawing:
    | AbsentDrawing
    | NumberDrawing
    | LineDrawing
    | ImageDrawing
    | HistogramDrawing
    | GridDrawing
    | HealthDrawing;
}
export interface AbsentDrawing {
  type: "absent";
  text: string;
  fallback: HealthDrawing | AbsentDrawing | null;
}
export interface HealthDrawing {
  type: "health";
  blocks: Blocks;
  mean: Float64Array;
}
export interface NumberDrawing {
  type: "number";
  text: string;
}
export interface LineDrawing {
  type: "line";
  blocks: Blocks;
}
export interface ImageDrawing {
  type: "image";
  blocks: Blocks;
  layout: ImageLayout;
}
export interface ImageLayout {
  y: number;
  x: number;
  color: number | null;
  columns: number;
}
export interface HistogramDrawing {
  type: "histogram";
  edges: Float64Array;
  counts: Float64Array;
}
export interface GridDrawing {
  type: "grid";
  top: number;
  left: number;
  height: number;
  width: number;
  row_labels: string[];
  column_labels: string[];
  cells: string[][];
  marked: [number, number] | null;
}
export interface SelectionRequest {
  recording?: string | null;
  row: number;
  time?: string;
  slice?: string;
}
export interface PreviewsRequest {
  rows?: number[];
  recording?: string | null;
}
export interface Preview {
  watch: number;
  row: number;
  text: string;
}
export interface EntryRequest {
  recording?: string | null;
  row: number;
}
export interface FirstNonFinite {
  row: number;
  kind: "bad" | "nan";
  index: number[] | null;
}
export interface SeekRequest {
  recording?: string | null;
  rules: Rule[];
  conditions: string[];
  last: boolean;
  start?: number;
  stop?: number | null;
}
export interface ExplainResponse {
  recording: string;
  verdict: "clean" | "harm" | "inconclusive";
  summary: string;
  findings: Finding[];
  gaps: string[];
  exceptions: ExceptionReport[];
  recordings: CoveredRecording[];
  notes: string[];
  overwritten: number[];
}
export interface Finding {
  recording: string;
  rank: number | null;
  tensor: string;
  op: string;
  run: number;
  row: number | null;
  step: number | null;
  phase: string | null;
  layer: string | null;
  file: string | null;
  line: number | null;
  function: string | null;
  source: string | null;
  library_frame: SourceLocation | null;
  harmful: boolean | null;
  reached: "exception" | "gradient" | "metric" | "optimizer_state" | "result" | "weight" | null;
  origin: "backward" | "collective" | "constant" | "feed" | "op" | "unseen" | "update" | "weight";
  summary: string;
  outcome: string;
  horizon: string | null;
  advice: string | null;
  health: Health | null;
  forward: string | null;
  inputs: PathStep[];
  elements: Element[];
  path: PathStep[];
  turned: LocatedStep | null;
  lead_up: Trend[];
  bad_runs: number;
  related: string[];
  other_recordings: string[];
}
export interface SourceLocation {
  file: string;
  line: number;
  function: string;
  source: string | null;
}
export interface PathStep {
  tensor: string;
  op: string;
  run: number;
  row: number | null;
  health: Health | null;
}
export interface Element {
  index: number[];
  value: number;
  inputs: (number | null)[];
  text: string;
}
export interface LocatedStep {
  step: PathStep;
  file: string | null;
  line: number | null;
  source: string | null;
}
export interface Trend {
  tensor: string;
  statistic: "max" | "min" | "zero";
  runs: number[];
  values: number[];
  text: string;
}
export interface ExceptionReport {
  recording: string;
  rank: number | null;
  type: string;
  message: string;
  traceback: string;
  summary: string;
  fatal: boolean;
  run: number | null;
  step: number | null;
  node: string | null;
  op: string | null;
  file: string | null;
  line: number | null;
  function: string | null;
  source: string | null;
  library_frame: SourceLocation | null;
  inputs: OpInput[];
}
export interface OpInput {
  tensor: string | null;
  dtype: string;
  shape: number[];
  health: Health | null;
}
export interface CoveredRecording {
  id: string;
  label: string;
  rank: number | null;
  status: string;
  run_count: number;
  verdict: "clean" | "harm" | "inconclusive";
}
export interface DiffRequest {
  other?: string;
  rtol?: string;
  atol?: string;
  recording?: string | null;
}
export interface Comparison {
  recording: string;
  other_recording: string;
  verdict: "different" | "inconclusive" | "same";
  summary: string;
  gaps: string[];
  first: Difference | null;
  following: Difference[];
  divergence: GraphDivergence | null;
  growth: Growth[];
  renamed: {
    [k: string]: string;
  };
  unmatched: Unmatched;
  other_unmatched: Unmatched;
  by_values: number;
  by_health: number;
  rtol: number;
  atol: number | null;
  notes: string[];
}
export interface Difference {
  tensor: string;
  run: number;
  row: number;
  other_tensor: string;
  other_run: number;
  other_row: number;
  op: string;
  file: string | null;
  line: number | null;
  source: string | null;
  other_file: string | null;
  other_line: number | null;
  other_source: string | null;
  compared: "health" | "shapes" | "values";
  summary: string;
  error: number | null;
  relative_error: number | null;
  count: number | null;
  size: number | null;
  index: number[] | null;
  value: number | string | null;
  other_value: number | string | null;
  health: Health | null;
  other_health: Health | null;
}
export interface GraphDivergence {
  summary: string;
  lines: DivergentLine[];
  other_lines: DivergentLine[];
  precedes_difference: boolean;
}
export interface DivergentLine {
  nodes: string[];
  ops: string[];
  scopes: string[];
  file: string | null;
  line: number | null;
  source: string | null;
  library_file: string | null;
  library_line: number | null;
  library_source: string | null;
}
export interface Growth {
  tensor: string;
  runs: number[];
  errors: number[];
  by_health: boolean;
}
export interface Unmatched {
  tensors: string[];
  runs: number;
  entries: number;
}
export interface AddRulesCommand {
  type: "add_rules";
  rules: Rule[];
}
export interface AddConditionCommand {
  type: "add_condition";
  condition: string;
}
export interface RemoveConditionCommand {
  type: "remove_condition";
  condition: string;
}
export interface StepCommand {
  type: "step";
  stop: string;
}
export interface ResumeCommand {
  type: "resume";
  stop: string;
  runs?: number | null;
  until?: string[];
  to?: Selector | null;
  breakpoints?: boolean;
}
export interface PauseCommand {
  type: "pause";
  recording?: string | null;
}
export interface DetachCommand {
  type: "detach";
  recording?: string | null;
}
export interface HealthOnlyCommand {
  type: "health_only";
  on?: boolean;
}
export interface ViewerState {
  type: "state";
  version: number;
  policy: Policy;
  clients: ClientState[];
  addresses: string[];
  disk: string | null;
  warnings: string[];
  down: string[];
  counters: Counters;
  live: boolean;
}
export interface Policy {
  rules: Rule[];
  conditions: string[];
  pause_at_start: boolean;
  keep_unasked: boolean;
  health_only: boolean;
}
export interface ClientState {
  recording: string;
  label: string;
  client: string;
  status: "failed" | "finished" | "gone" | "paused" | "running";
  run: number | null;
  stop: StopInfo | null;
  goal: ResumeTarget;
  watched: number;
  pending: boolean;
  pausing: boolean;
  detached: boolean;
}
export interface StopInfo {
  id: string;
  recording: string;
  reason: "breakpoint" | "condition" | "disk" | "pause" | "runs" | "start" | "step";
  run: number;
  tensor: string | null;
  device: string | null;
  row: number | null;
  condition: string | null;
  caveat: string | null;
}
export interface ResumeTarget {
  step: "any" | "watched" | null;
  run: number | null;
  until: string[];
  to: Selector | null;
  breakpoints: boolean;
}
export interface Counters {
  events: number;
  entries: number;
  bytes: number;
  backlog_bytes: number;
  skipped: number;
  stops: number;
}
export interface Committed {
  type: "committed";
  recording: string;
  rows: number;
  runs: number;
}
