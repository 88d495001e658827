import { type GraphColumns, NodeFlag } from "../api/generated";

/** The merged graph of a recording. A node is identified by its index in `names`. */
export class Graph {
  readonly columns: GraphColumns;
  readonly names: string[];
  private readonly indexByName = new Map<string, number>();
  private ranks?: Int32Array;

  constructor(columns: GraphColumns) {
    this.columns = columns;
    this.names = columns.names;
    for (let node = 0; node < this.names.length; node++) this.indexByName.set(this.names[node], node);
  }

  /** Return the index of the node called `name`, if there is one. */
  findNode(name: string): number | undefined {
    return this.indexByName.get(name);
  }

  /** Return the indices of the nodes in `names`, skipping unknown names. */
  findNodes(names: Iterable<string>): number[] {
    return [...names].flatMap((name) => this.findNode(name) ?? []);
  }

  /** Return the indices of all nodes. */
  listNodes(): number[] {
    return this.names.map((_, node) => node);
  }

  /** Return the op type of `node`. */
  getOpType(node: number): string {
    return this.columns.ops.names[this.columns.ops.indexes[node]];
  }

  /** Return whether `node` has any of the `NodeFlag` bits in `flag`. */
  hasFlag(node: number, flag: number): boolean {
    return (this.columns.flags[node] & flag) !== 0;
  }

  /** Return whether `node` is a `Const` op. */
  isConstant(node: number): boolean {
    return this.getOpType(node) === "Const";
  }

  /** Return whether `node` is part of the backward pass, or of the weight update that follows it. */
  isBackward(node: number): boolean {
    return this.hasFlag(node, NodeFlag.backward);
  }

  /** Each node's index in a topological order that puts a constant directly before its first consumer. */
  get rank(): Int32Array {
    this.ranks ??= this.computeRanks();
    return this.ranks;
  }

  /**
   * Compute `rank` by depth-first search. The stack is explicit, because a chain may exceed the recursion
   * limit.
   */
  private computeRanks(): Int32Array {
    const { input_starts: starts, input_nodes: inputs } = this.columns;
    const nodeCount = this.names.length;
    const ranks = new Int32Array(nodeCount);
    const visited = new Uint8Array(nodeCount);
    const isSource = (node: number) => starts[node] === starts[node + 1];
    const nextInputOffsets = starts.slice();
    let rank = 0;
    const assignRank = (node: number) => {
      if (visited[node]) return;
      visited[node] = 1;
      ranks[node] = rank++;
    };
    for (let root = 0; root < nodeCount; root++) {
      if (visited[root] || isSource(root)) continue;
      visited[root] = 1;
      const stack = [root];
      while (stack.length) {
        const node = stack[stack.length - 1];
        if (nextInputOffsets[node] < starts[node + 1]) {
          const input = inputs[nextInputOffsets[node]++];
          if (visited[input] || isSource(input)) continue;
          visited[input] = 1;
          stack.push(input);
        } else {
          for (let i = starts[node]; i < starts[node + 1]; i++) assignRank(inputs[i]);
          ranks[node] = rank++;
          stack.pop();
        }
      }
    }
    for (let node = 0; node < nodeCount; node++) assignRank(node);
    return ranks;
  }
}
