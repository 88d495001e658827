/** Maintains the WebSocket connection and the broker state that it streams. */

import { create } from "zustand";
import type { ClientState, LiveMessage, ViewerState } from "../api/generated";
import { abortRequests, buildApiUrl } from "../api/http";
import { useView } from "./view";

interface LiveState {
  /** blocked: HTTP works, but the WebSocket does not open. refused: the broker rejects the token. */
  connection: "connecting" | "open" | "lost" | "blocked" | "refused";
  /** Incremented on each connection, so that data fetched before a disconnection is fetched again. */
  epoch: number;
  broker: ViewerState | null;
}

/** The connection status and the latest broker state. */
export const useLive = create<LiveState>(() => ({ connection: "connecting", epoch: 0, broker: null }));

const RETRY_DELAY_MS = 500;
const HEARTBEAT_INTERVAL_MS = 5000;
const REQUEST_TIMEOUT_MS = 10_000;

/**
 * Return the broker's HTTP status, or 0 if it does not respond. A WebSocket failure does not expose its
 * cause.
 */
function fetchHttpStatus(): Promise<number> {
  return fetch(buildApiUrl("state"), {
    method: "HEAD",
    signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS),
  }).then(
    (response) => response.status,
    () => 0,
  );
}

/**
 * Open the WebSocket and reconnect whenever it fails. `onCommitted` is called with each recording that has
 * new data.
 */
export function connectToBroker(onCommitted: (recording: string) => void): void {
  const url = new URL(buildApiUrl("live"), location.href);
  url.protocol = url.protocol.replace("http", "ws");
  const socket = new WebSocket(url);
  // A broken tunnel or a suspended machine does not close the socket.
  const watchdog = setInterval(
    async () => document.hidden || (await fetchHttpStatus()) || reconnect(),
    HEARTBEAT_INTERVAL_MS,
  );

  async function reconnect() {
    if (!socket.onclose) return;
    socket.onclose = socket.onmessage = socket.onopen = null;
    socket.close();
    clearInterval(watchdog);
    const wasOpen = useLive.getState().connection === "open";
    if (wasOpen) {
      abortRequests();
      useLive.setState({ connection: "lost" });
    }
    // Browsers throttle a WebSocket that fails repeatedly, so poll over HTTP until the broker responds.
    for (;;) {
      await new Promise((resolve) => setTimeout(resolve, RETRY_DELAY_MS));
      const status = await fetchHttpStatus();
      if (status === 200 && useLive.getState().connection === "connecting")
        useLive.setState({ connection: "blocked" });
      if (status === 200) return connectToBroker(onCommitted);
      useLive.setState({ connection: status === 401 || status === 403 ? "refused" : "lost" });
    }
  }

  socket.onopen = () => useLive.setState(({ epoch }) => ({ connection: "open", epoch: epoch + 1 }));
  socket.onmessage = (event) => {
    const message: LiveMessage = JSON.parse(event.data);
    if (message.type === "state") useLive.setState({ broker: message });
    else if (message.type === "committed") onCommitted(message.recording);
  };
  socket.onclose = reconnect;
}

/** Return whether `client` is running or paused. */
export function isActive(client: ClientState | undefined): client is ClientState {
  return client?.status === "running" || client?.status === "paused";
}

function findClient(live: LiveState, recording: string): ClientState | undefined {
  return live.broker?.clients.find((client) => client.recording === recording);
}

/** Return the client of the displayed recording, if it has connected to this broker. */
export function getDisplayedClient(): ClientState | undefined {
  return findClient(useLive.getState(), useView.getState().recording);
}

/**
 * Return `selector` applied to the displayed client. The component renders again only when the result
 * changes.
 */
export function useClient<T>(selector: (client: ClientState | undefined) => T): T {
  const recording = useView((view) => view.recording);
  return useLive((live) => selector(findClient(live, recording)));
}
