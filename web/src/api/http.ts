/** The page's HTTP client. `ViewRoutes` gives the request and response type of each view route. */

import { decode, ExtensionCodec } from "@msgpack/msgpack";
import type { Command, ViewRoutes } from "./generated";

/** The view routes that respond in MessagePack. */
export type ViewName = Exclude<keyof ViewRoutes, "npy">;
export type RequestOf<Name extends keyof ViewRoutes> = ViewRoutes[Name]["request"];
export type ResponseOf<Name extends keyof ViewRoutes> = ViewRoutes[Name]["response"];

const extensionCodec = new ExtensionCodec();
for (const [type, TypedArray] of [Float64Array, Int32Array, Uint8Array].entries()) {
  // The copy aligns the elements.
  extensionCodec.register({
    type,
    encode: () => null,
    decode: (bytes) => new TypedArray(bytes.slice().buffer),
  });
}

let busyMs = 0;
let abortController = new AbortController();

/** Abort all pending requests. On a dead connection they would block later ones for minutes. */
export function abortRequests(): void {
  abortController.abort();
  abortController = new AbortController();
}

/** Return the milliseconds spent waiting for the gateway since the last call, and reset the count. */
export function takeBusyTime(): number {
  const elapsedMs = busyMs;
  busyMs = 0;
  return elapsedMs;
}

/** Return the URL of the API route `path`. It is relative, so it keeps a proxy's prefix. */
export function buildApiUrl(path: string): string {
  return `api/${path}`;
}

/** POST `body` as JSON to `path`, or GET `path` without one. Throw the gateway's message on an error. */
async function sendRequest(path: string, body?: object): Promise<Response> {
  const postOptions = {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
  };
  const startMs = performance.now();
  const response = await fetch(buildApiUrl(path), {
    signal: abortController.signal,
    ...(body === undefined ? {} : postOptions),
  }).catch(() => {
    throw new Error("The broker does not respond.");
  });
  busyMs += performance.now() - startMs;
  if (response.ok) return response;
  const details = await response.json().catch(() => ({}));
  throw new Error(details.error || details.message || `The broker responded with status ${response.status}.`);
}

/** Send the arrays of `request` in the body, and its other fields in the query. Omit null fields. */
function sendViewRequest(name: keyof ViewRoutes, request: object): Promise<Response> {
  const query = new URLSearchParams();
  let body: Record<string, unknown> | undefined;
  for (const [key, value] of Object.entries(request)) {
    if (Array.isArray(value)) body = { ...body, [key]: value };
    else if (value != null) query.set(key, String(value));
  }
  return sendRequest(`views/${name}${query.size ? `?${query}` : ""}`, body);
}

/** Send `request` to the view route `name`, and decode the response. */
export async function fetchView<Name extends ViewName>(
  name: Name,
  request: RequestOf<Name>,
): Promise<ResponseOf<Name>> {
  const response = await sendViewRequest(name, request);
  return decode(await response.arrayBuffer(), { extensionCodec }) as ResponseOf<Name>;
}

/** Download the selection of `request` as a `.npy` file. */
export async function fetchNpy(request: RequestOf<"npy">): Promise<ResponseOf<"npy">> {
  return (await sendViewRequest("npy", request)).blob();
}

/** Send `command` to run control. Throw if it is refused. */
export async function sendCommand(command: Command): Promise<void> {
  await sendRequest("command", command);
}

/** Return the message of `error`, which may be any thrown value. */
export function getErrorMessage(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}
