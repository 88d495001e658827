/** Reads the latest entry of each watch at the time cursor. */

import type { EntryFormat, FrameResponse, Health, NewWatches } from "../api/generated";
import { formatDevice, getNodeName } from "./format";
import { HEALTH_FIELD_COUNT } from "./health";

/** One debug op on one tensor of one device. */
export interface Watch {
  tensor: string;
  device: string;
  debug_op: string;
}

/** The watches of a recording. The list is append-only, and a watch is identified by its index. */
export class WatchList {
  readonly list: readonly Watch[];
  private readonly watchesByNode: Map<string, number[]> = new Map();

  constructor(list: readonly Watch[]) {
    this.list = list;
    const getOutputSlot = (watchIndex: number) => Number(list[watchIndex].tensor.split(":").at(-1));
    for (let watchIndex = 0; watchIndex < list.length; watchIndex++) {
      const node = getNodeName(list[watchIndex].tensor);
      const nodeWatches = this.watchesByNode.get(node);
      if (nodeWatches)
        nodeWatches.splice(
          nodeWatches.findLastIndex((other) => getOutputSlot(other) <= getOutputSlot(watchIndex)) + 1,
          0,
          watchIndex,
        );
      else this.watchesByNode.set(node, [watchIndex]);
    }
  }

  /** Return a list that also contains the new watches of a frame. */
  withAppended({ tensors, devices, debug_ops }: NewWatches): WatchList {
    const added = tensors.map((tensor, i) => ({
      tensor,
      device: devices.names[devices.indexes[i]],
      debug_op: debug_ops.names[debug_ops.indexes[i]],
    }));
    return added.length ? new WatchList(this.list.concat(added)) : this;
  }

  /** Return the watches on the node `name`, ordered by output slot. */
  findByNode(name: string): readonly number[] {
    return this.watchesByNode.get(name) ?? [];
  }

  /** Return the watches on `tensor`. */
  findByTensor(tensor: string): number[] {
    return this.findByNode(getNodeName(tensor)).filter(
      (watchIndex) => this.list[watchIndex].tensor === tensor,
    );
  }

  /**
   * Return the device or debug op that distinguishes `watchIndex` from other watches on its tensor, or "" if
   * it is the only one.
   */
  getVariant(watchIndex: number): string {
    const { tensor, device, debug_op } = this.list[watchIndex];
    const siblings = this.findByTensor(tensor).map((other) => this.list[other]);
    const parts = [
      siblings.some((other) => other.device !== device) && formatDevice(device),
      siblings.some((other) => other.debug_op !== debug_op) && debug_op,
    ];
    return parts.filter(Boolean).join(" ");
  }
}

/** The latest entry of one watch at the cursor. */
export interface LatestEntry extends EntryFormat {
  watch: number;
  row: number;
  run: number;
  count: number;
  health: Health;
  /** Whether the entry is from a run before the cursor's. */
  stale: boolean;
}

/** Return whether `dtype` has health. Strings and handles have none, which differs from unobserved health. */
export function isNumeric({ dtype }: EntryFormat): boolean {
  return !["string", "resource", "variant"].includes(dtype);
}

/** Return the health of the latest entry of `watch` in `frame`. */
export function getHealth(frame: FrameResponse, watch: number): Health {
  return frame.snapshot.health.subarray(watch * HEALTH_FIELD_COUNT, (watch + 1) * HEALTH_FIELD_COUNT);
}

/** Return the latest entry of `watch` in `frame`, or null if it has none up to the cursor. */
export function getLatestEntry(frame: FrameResponse, watch: number | undefined): LatestEntry | null {
  const { row, run, count, form, forms } = frame.snapshot;
  if (watch === undefined || !(row[watch] >= 0)) return null;
  return {
    ...forms[form[watch]],
    watch,
    row: row[watch],
    run: run[watch],
    count: count[watch],
    health: getHealth(frame, watch),
    stale: run[watch] < frame.run,
  };
}

/** Return the newest run's entry among `watches` on one tensor or node, preferring an entry with a value. */
export function selectLatestEntry(frame: FrameResponse, watches: readonly number[]): LatestEntry | null {
  const entries = watches.flatMap((watch) => getLatestEntry(frame, watch) ?? []);
  return entries.sort((a, b) => b.run - a.run || a.absent.length - b.absent.length)[0] ?? null;
}
