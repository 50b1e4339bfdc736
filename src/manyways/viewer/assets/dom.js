// DOM helpers. User text reaches the document only through `textContent` and attribute values.

const getElement = (id) => document.getElementById(id);
const cloneTemplate = (id) => getElement(id).content.firstElementChild.cloneNode(true);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

function createElement(tag, properties = {}) {
  return Object.assign(document.createElement(tag), properties);
}

function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Give `container` one child for each item. A child is reused while its key lasts, so it keeps the focus. */
function syncChildren(container, items, getKey, createChild, updateChild = () => {}) {
  const keys = items.map((item, index) => JSON.stringify(getKey(item, index)));
  const children = new Map([...container.children].map((child) => [child.dataset.key, child]));
  const keySet = new Set(keys);
  for (const [key, child] of children) {
    if (!keySet.has(key)) child.remove();
  }
  items.forEach((item, index) => {
    const child = children.get(keys[index]) ?? createChild(item, index);
    child.dataset.key = keys[index];
    if (container.children[index] !== child) container.insertBefore(child, container.children[index] ?? null);
    updateChild(child, item, index);
  });
}

/** `options` holds [value, label] pairs. */
function syncOptions(select, options, selectedValue) {
  syncChildren(select, options, (option) => option, ([value, label]) => new Option(label, value));
  select.value = selectedValue;
}

/** Format `value` with three significant digits of `scale`, so that a changing value keeps its width. */
function formatNumber(value, scale = value) {
  if (value === null || value === undefined) return "–";
  if (Math.abs(value) >= 1e6) return value.toExponential(1);
  const magnitude = Math.floor(Math.log10(Math.max(Math.abs(scale), Math.abs(value)) || 1));
  const text = value.toFixed(clamp(2 - magnitude, 0, 4));
  return Number(text) === 0 ? text.replace("-", "") : text.replace("-", "−");
}
