// The page's scripts are joined into one module, this file first.

const byId = (id) => document.getElementById(id);

/** Strings among the children become text nodes, so nothing is ever parsed as markup. */
function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children.filter(Boolean));
  return node;
}

const number = (value) =>
  value == null ? "–" : value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });

/** Keys last as long as the tab. `kind` is "admin" or "api". */
function keepKey(kind, key) {
  sessionStorage.setItem(kind, key.trim());
  byId("forget").hidden = false;
}

function call(kind, path, options = {}) {
  const key = sessionStorage.getItem(kind);
  const bytes = String.fromCharCode(...new TextEncoder().encode(key ?? "")); // a header holds bytes
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${bytes}` }) };
  return fetch(path, { ...options, headers });
}

async function errorOf(response) {
  const body = await response.json().catch(() => null);
  return body?.error?.message ?? `The router answered ${response.status}.`;
}

byId("forget").hidden = !sessionStorage.length;
byId("forget").onclick = () => {
  sessionStorage.clear();
  location.reload();
};
