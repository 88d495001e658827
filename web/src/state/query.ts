import { useEffect, useState } from "react";
import { fetchView, getErrorMessage, type RequestOf, type ResponseOf, type ViewName } from "../api/http";
import { createLatestOnlyQueue } from "../lib/latestOnly";
import { useLive } from "./live";
import { useView } from "./view";

/** The state of a request made by `useQuery`. */
export interface QueryResult<T> {
  data?: T;
  error?: string;
  /** Whether `data` or `error` belongs to a previous query. */
  loading: boolean;
}

/**
 * Fetch the view `name` of the displayed recording, and again whenever `query` or `version` changes. Only one
 * request is in flight, so fast scrubbing adds no load on the gateway. A null `query` sends no request.
 */
export function useQuery<Name extends ViewName>(
  name: Name,
  query: RequestOf<Name> | null,
  version: unknown = null,
): QueryResult<ResponseOf<Name>> {
  const recording = useView((state) => state.recording);
  const epoch = useLive((live) => live.epoch);
  const [submitJob] = useState(createLatestOnlyQueue);
  const [response, setResponse] = useState<{ key: string; data?: ResponseOf<Name>; error?: string } | null>(
    null,
  );
  const key = query && JSON.stringify([name, { recording, ...query }, version, epoch]);

  useEffect(() => {
    submitJob(async () => {
      if (!key) return setResponse(null);
      const [route, request]: [Name, RequestOf<Name>] = JSON.parse(key);
      try {
        setResponse({ key, data: await fetchView(route, request) });
      } catch (error) {
        setResponse({ key, error: getErrorMessage(error) });
      }
    });
  }, [key, submitJob]);

  if (!key) return { loading: false };
  return { data: response?.data, error: response?.error, loading: response?.key !== key };
}
