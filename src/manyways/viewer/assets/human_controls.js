// The keys and buttons with which a person controls an agent.

const KEY_NAMES = { ArrowLeft: "left", ArrowRight: "right", ArrowUp: "up", ArrowDown: "down", " ": "space" };
const KEY_SYMBOLS = { left: "←", right: "→", up: "↑", down: "↓" };
const MAX_VISIBLE_CONTROLS = 32; // with more, the illegal ones are hidden instead of dimmed
const heldControls = new Map(); // control indices, by the key or pointer that holds them

function setHeldControl(source, controlIndex) {
  if (heldControls.get(source) === controlIndex) return;
  if (controlIndex === undefined) heldControls.delete(source);
  else heldControls.set(source, controlIndex);
  const indices = [...heldControls.values()];
  sendCommand("set_held_controls", { control_indices: indices });
  document.querySelectorAll(".human-controls button").forEach((button, index) => {
    button.classList.toggle("primary", indices.includes(index));
  });
}

const releaseControl = (source) => setHeldControl(source, undefined);
const releaseAllControls = () => [...heldControls.keys()].forEach(releaseControl);

function createControlButton({ label, key }, index) {
  const button = createElement("button", { textContent: label });
  const keyText = KEY_SYMBOLS[key] ?? key;
  if (key !== null && keyText !== label) button.append(createElement("kbd", { textContent: keyText }));
  button.addEventListener("pointerdown", ({ pointerId }) => {
    if (!state.human.waits_for_move) setHeldControl(pointerId, index);
  });
  button.addEventListener("contextmenu", (event) => event.preventDefault());
  button.addEventListener("click", ({ detail }) => {
    const isFromKeyboard = detail === 0;
    if (!state.human.waits_for_move && !isFromKeyboard) return;
    setHeldControl("click", index);
    releaseControl("click");
  });
  return button;
}

function updateHumanControls(container, hasHuman) {
  container.hidden = !hasHuman;
  syncChildren(container, hasHuman ? state.human.controls : [], (control, index) => [index, control], createControlButton);
}

function showLegalControls(container, legalIndices) {
  const isLegal = new Set(legalIndices);
  [...container.children].forEach((button, index) => {
    button.ariaDisabled = !isLegal.has(index);
    button.hidden = container.childElementCount > MAX_VISIBLE_CONTROLS && !isLegal.has(index);
  });
}

function handleKeyDown(event) {
  if (!state?.human || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === "Escape") {
    sendCommand("release_control");
    getElement("take-control").focus();
    return;
  }
  const key = KEY_NAMES[event.key] ?? event.key.toLowerCase();
  const isForFocusedElement = event.target.matches(key === "space" ? "input, select, button" : "input, select");
  const index = state.human.controls.findIndex((control) => control.key === key);
  if (isForFocusedElement || index < 0) return;
  event.preventDefault();
  setHeldControl(event.code, index);
}

addEventListener("keydown", handleKeyDown);
addEventListener("keyup", ({ code }) => releaseControl(code));
addEventListener("pointerup", ({ pointerId }) => releaseControl(pointerId));
addEventListener("pointercancel", ({ pointerId }) => releaseControl(pointerId));
addEventListener("blur", releaseAllControls);
