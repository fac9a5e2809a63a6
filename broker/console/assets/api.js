// The broker's read-only calls, in protobuf's JSON form: a 64-bit number is a string, and an unset field is absent.

export class Unreachable extends Error {}

export async function call(name, request = {}) {
  let response, body;
  try {
    // From the origin, since a relative address would inherit a user name in the page's own, which fetch refuses.
    const url = new URL(`api/${name}`, location.origin + location.pathname);
    url.searchParams.set("request", JSON.stringify(request));
    response = await fetch(url, { signal: AbortSignal.timeout(8000) });
    body = await response.text();
  } catch {
    throw new Unreachable();
  }
  const isJson = response.headers.get("content-type") === "application/json";
  if (response.ok) return JSON.parse(body);
  throw new Error(isJson ? JSON.parse(body).error : body);
}

// For a part of a page that may fail alone, as it does for a user who may not see it.
export async function attempt(name, request) {
  try {
    return await call(name, request);
  } catch (error) {
    if (error instanceof Unreachable) throw error;
    return { failure: error.message };
  }
}
