// Loaded into pi and opencode by `unstall run`. It sends each turn through the proxy, to the address that the agent chose.
// Changing their providers' base URLs would not do: they shape a request by its base URL, and some come from a login.

const { via, overrides, unset } = JSON.parse(process.env._UNSTALL_RUN ?? "{}");
const TURN = /(\/chat\/completions|\/responses|(\/v1|\/anthropic)\/messages)\/?$/;
const INSTALLED = Symbol.for("unstall.reroute"); // pi loads its extensions again on /reload.

function rerouted(input, init) {
  const url = URL.parse(input?.url ?? input);
  const method = init?.method ?? input?.method ?? "GET";
  if (!url || method.toUpperCase() !== "POST" || !/^https?:$/.test(url.protocol) || url.username) return null;
  for (const [base, ours] of Object.entries(overrides)) {
    if (url.href.startsWith(`${base}/`)) return ours + url.href.slice(base.length);
  }
  const signed = new Headers(init?.headers ?? input?.headers).get("authorization")?.startsWith("AWS4-");
  if (signed || !TURN.test(url.pathname)) return null;
  return `${via}${url.protocol.slice(0, -1)}/${encodeURI(url.host)}${url.pathname}${url.search}`;
}

if (via && !globalThis[INSTALLED]) {
  globalThis[INSTALLED] = true;
  for (const name of unset) delete process.env[name]; // These were only for the agent's start.
  globalThis.fetch = new Proxy(globalThis.fetch, {
    apply(fetch, _, [input, init]) {
      const url = rerouted(input, init);
      return fetch(url && input.url ? new Request(url, input) : (url ?? input), init);
    },
  });
}

export default async () => ({}); // A plugin with no hooks.
