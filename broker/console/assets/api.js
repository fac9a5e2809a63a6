// The broker's read-only calls, in protobuf's JSON form: a 64-bit number is a string, and an unset field is absent.

const TOKEN = "skidway-session";

export class Unreachable extends Error {}

export class Refusal extends Error {
  constructor(status, { error, code }) {
    super(error[0].toUpperCase() + error.slice(1) + (/[.?]$/.test(error) ? "" : "."));
    Object.assign(this, { status, code });
  }
}

// Resolves to the reply, and the milliseconds of CPU time that it cost the broker.
export async function ask(name, query = {}, { body, signal, authorization } = {}) {
  const token = localStorage.getItem(TOKEN);
  authorization ??= token && `Session ${token}`;
  let response, text;
  try {
    // From the origin, since a relative address would inherit a user name in the page's own, which fetch refuses.
    const url = new URL(`api/${name}?${new URLSearchParams(query)}`, location.origin + location.pathname);
    response = await fetch(url, {
      method: body ? "POST" : "GET",
      body,
      headers: authorization ? { authorization } : {},
      signal: AbortSignal.any([AbortSignal.timeout(8000), ...(signal ? [signal] : [])]),
    });
    text = await response.text();
  } catch {
    throw new Unreachable(`The broker at ${location.host} is unreachable.`);
  }
  const isJson = response.headers.get("content-type") === "application/json";
  if (!response.ok) throw new Refusal(response.status, isJson ? JSON.parse(text) : { error: `the answer was ${response.status} ${response.statusText}` });
  return [JSON.parse(text), Number(response.headers.get("server-timing")?.split("=")[1] ?? 0)];
}

export const call = (name, request = {}, options = {}) => ask(name, { request: JSON.stringify(request) }, options);

export async function signIn(user, secret) {
  const login = btoa(String.fromCharCode(...new TextEncoder().encode(`${user}:${secret}`)));
  const [{ token }] = await ask("sign-in", {}, { authorization: `Basic ${login}` });
  localStorage.setItem(TOKEN, token);
}

export async function signOut() {
  try {
    await ask("sign-out");
  } catch {
    // The session has ended already, or ends with its broker.
  }
  localStorage.removeItem(TOKEN);
}
