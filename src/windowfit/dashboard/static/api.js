// Requests to the server that served the page. URLs are relative, so the app can be mounted under any path.

/** Throws an error with the response's text and `status` if the request fails. */
async function fetchResponse(path, options) {
  const response = await fetch(path, options).catch(() => {
    throw new Error("The server does not answer. Check that windowfit is still running.");
  });
  if (!response.ok) throw Object.assign(new Error(await response.text()), { status: response.status });
  return response;
}

export const fetchText = async (path) => (await fetchResponse(path)).text();

/** Returns `parameters` as a query string, without the null and empty values. */
export function buildQuery(parameters) {
  return new URLSearchParams(Object.entries(parameters).filter(([, value]) => value != null && value !== ""));
}

export async function getJson(endpoint, parameters = {}) {
  return JSON.parse(await fetchText(`api/${endpoint}?${buildQuery(parameters)}`));
}

function postBody(endpoint, body, signal) {
  const headers = { "Content-Type": "application/json" };
  return fetchResponse(`api/${endpoint}`, { method: "POST", headers, body: JSON.stringify(body), signal });
}

export const postJson = async (endpoint, body) => (await postBody(endpoint, body)).json();

/** Returns the `result` of an endpoint that sends JSON Lines. `onProgress` receives the counts of each `progress`. */
export async function postWithProgress(endpoint, body, onProgress, signal) {
  const response = await postBody(endpoint, body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let incompleteLine = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    signal.throwIfAborted();
    const lines = (incompleteLine + chunk.value).split("\n");
    incompleteLine = lines.pop();
    for (const { progress, error, result } of lines.map((line) => JSON.parse(line))) {
      if (error) throw new Error(error);
      if (result) return result;
      onProgress(...progress);
    }
  }
  throw new Error("The response ended early. Check that windowfit is still running.");
}

/**
 * Returns a function that runs `task`. All calls made while it runs result in one more run, so that dragging a slider
 * does not queue requests. `onRunningChange` receives true before the first run, and false after the last.
 */
export function coalesceCalls(task, onRunningChange) {
  let isRunning = false;
  let isPending = false;
  return async () => {
    isPending = true;
    if (isRunning) return;
    isRunning = true;
    onRunningChange?.(true);
    try {
      while (isPending) {
        isPending = false;
        await task();
      }
    } finally {
      isRunning = false;
      onRunningChange?.(false);
    }
  };
}
