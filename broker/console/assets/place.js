// The address bar holds where the user is: #/PART/PART?NAME=VALUE. All that is on screen follows from it.

let draw = () => {};

export const onRedraw = (action) => (draw = action);
export const redraw = () => draw();

export function place() {
  const [path, query = ""] = location.hash.slice(2).split(/\?(.*)/s);
  const options = Object.fromEntries(new URLSearchParams(query));
  try {
    return { parts: path ? path.split("/").map(decodeURIComponent) : [], options };
  } catch {
    return { parts: [], options }; // A malformed escape.
  }
}

export function route(parts, options = {}) {
  const query = new URLSearchParams(Object.entries(options).filter(([, value]) => value !== undefined && value !== ""));
  return `#/${parts.map(encodeURIComponent).join("/")}${query.size ? `?${query}` : ""}`;
}

// For a filter or an order, which Back should not go through one key at a time.
export function adjust(options) {
  const now = place();
  history.replaceState(history.state, "", route(now.parts, { ...now.options, ...options }));
  redraw();
}
