// The settings of the selected panel, and the contexts that all panels share.

const SLIDER_STEP_COUNT = 100;
const ECHO_DELAY_MS = 400; // a state that arrives this soon after an edit may precede it

const getSelectedPanel = () => state.panels.find(({ id }) => id === selectedPanelId);
const sendPanelCommand = (type, fields) => sendCommand(type, { panel_id: selectedPanelId, ...fields });

/**
 * Create a slider that calls `onChange(value)`. With `checkboxLabel`, it has a checkbox that calls `onChange(null)`
 * to leave the value free.
 */
function createSlider({ name, low, high, is_integer: isInteger }, checkboxLabel, onChange) {
  const element = cloneTemplate("slider-template");
  const [checkbox, input] = element.querySelectorAll("input");
  // The input counts steps, because a fractional `step` can make the maximum unreachable.
  const stepCount = isInteger ? high - low : SLIDER_STEP_COUNT;
  const getValue = () => {
    const value = clamp(low + ((high - low) * input.valueAsNumber) / stepCount, low, high);
    return isInteger ? Math.round(value) : value;
  };
  const format = (value) => (isInteger ? String(value) : formatNumber(value, high - low));
  let editTime = -Infinity;
  let editedPanelId;
  element.querySelector(".name").textContent = name;
  element.querySelector(".low").textContent = format(low);
  element.querySelector(".high").textContent = format(high);
  Object.assign(input, { min: 0, max: stepCount, value: stepCount / 2, ariaLabel: name });
  Object.assign(checkbox, { hidden: !checkboxLabel, disabled: !checkboxLabel, ariaLabel: `${checkboxLabel} ${name}` });
  checkbox.addEventListener("change", () => onChange(checkbox.checked ? getValue() : null));
  input.addEventListener("input", () => {
    editTime = performance.now();
    editedPanelId = selectedPanelId;
    onChange(getValue());
  });
  element.showValue = (value, isFree, text = isFree ? `≈ ${format(value)}` : format(value)) => {
    const isEditing = !isFree && editedPanelId === selectedPanelId && performance.now() - editTime < ECHO_DELAY_MS;
    if (value !== null && !isEditing) input.value = (stepCount * (value - low)) / (high - low);
    checkbox.checked = !isFree;
    input.ariaValueText = text;
    element.classList.toggle("free", isFree);
    setText(element.querySelector(".value"), text);
  };
  return element;
}

function syncSliders(containerId, ranges, checkboxLabel, getCommand, showValue) {
  const createChild = (range, index) => createSlider(range, checkboxLabel, (value) => {
    sendThrottledCommand(`${containerId} ${index}`, ...getCommand(value, range, index));
  });
  const getKey = ({ name, low, high }) => [name, low, high];
  syncChildren(getElement(containerId), ranges, getKey, createChild, showValue);
}

function updateTargets(panel) {
  const getCommand = (value, { name }) => ["set_target", { panel_id: selectedPanelId, name, value }];
  syncSliders("target-sliders", state.feature_ranges, "Hold", getCommand, (slider, { name }) => {
    const isFree = !Object.hasOwn(panel.targets, name);
    slider.showValue(isFree ? panel.predicted_features[name] : panel.targets[name], isFree);
  });
}

function updateLatent(panel) {
  const axisNames = state.feature_ranges.length ? [] : state.latent_axes;
  const axes = state.has_finite_latents ? [] : axisNames.map((name) => ({ name, low: -1, high: 1 }));
  const getCommand = (value, _, axis) => [
    "set_latent_axes",
    { panel_id: selectedPanelId, first_axis: axis, values: [value] },
  ];
  syncSliders("latent-sliders", axes, "", getCommand, (slider, _, axis) => slider.showValue(panel.latent[axis], false));

  const createButton = (name, axis) => createElement("button", {
    textContent: name,
    onclick: () => sendCommand(...getCommand(1, name, axis)),
  });
  const buttonNames = state.has_finite_latents ? axisNames : [];
  getElement("latent-buttons").hidden = !buttonNames.length;
  syncChildren(getElement("latent-buttons"), buttonNames, (name) => name, createButton, (button, _, axis) => {
    button.ariaPressed = panel.latent[axis] === 1;
  });

  getElement("latent-map").hidden = axes.length < 2;
  const moveTo = (element, { latent: [x, y] }) => {
    Object.assign(element.style, { left: `${50 + 50 * x}%`, top: `${50 - 50 * y}%` });
  };
  const createMarker = ({ name }) => createElement("span", { textContent: name });
  syncChildren(getElement("latent-members"), state.members, ({ name }) => name, createMarker, moveTo);
  moveTo(getElement("latent-cursor"), panel);
}

function dragOnLatentMap(event) {
  const map = event.currentTarget;
  if (event.type === "pointerdown") map.setPointerCapture(event.pointerId);
  if (!map.hasPointerCapture(event.pointerId)) return;
  const { left, top, width, height } = map.getBoundingClientRect();
  const point = [(2 * (event.clientX - left)) / width - 1, 1 - (2 * (event.clientY - top)) / height];
  const values = point.map((value) => clamp(value / Math.max(Math.hypot(...point), 1), -1, 1));
  sendThrottledCommand("latent-map", "set_latent_axes", { panel_id: selectedPanelId, first_axis: 0, values });
}

function updateSkill(panel) {
  const ranges = state.has_skill ? [{ name: "Skill", low: 0, high: 1 }] : [];
  const getCommand = (skill) => ["set_skill", { panel_id: selectedPanelId, skill }];
  syncSliders("skill-slider", ranges, "Limit", getCommand, (slider) => {
    if (panel.skill === null) slider.showValue(1, true, "full");
    else slider.showValue(panel.skill, false);
  });
  setText(getElement("skill-note"), state.has_skill ? "" : "For a skill slider, run “manyways calibrate” on this run.");
}

function updateContexts() {
  getElement("contexts").hidden = !state.contexts.length;
  const getCommand = (value, { name }) => ["set_context", { name, value }];
  syncSliders("context-sliders", state.contexts, "Fix", getCommand, (slider, { value }) => {
    if (value === null) slider.showValue(null, true, "random");
    else slider.showValue(value, false);
  });
}

function updateHumanSettings(panel) {
  const human = state.human?.panel_id === panel.id ? state.human : null;
  const agentSelect = getElement("agent");
  const agents = Array.from({ length: state.agent_count }, (_, index) => [index, `Agent ${index + 1}`]);
  syncOptions(agentSelect, agents, human?.agent_index ?? (agentSelect.value || 0));
  agentSelect.hidden = agents.length === 1;
  setText(getElement("take-control"), human ? "Release control (Esc)" : "Take control");
  getElement("wait-field").hidden = !human || state.is_turn_based;
  getElement("wait-for-move").checked = Boolean(human?.waits_for_move);
  getElement("opponent-field").hidden = agents.length === 1 || Boolean(human);
  const opponents = [["", "The same style"], ...state.members.map(({ name }) => [name, name])];
  syncOptions(getElement("opponent"), opponents, panel.opponent ?? "");
}

function describeStyleControls(panel) {
  if (panel.misses_targets) return "No latent meets all these targets at the quality floor. This is the nearest one.";
  if (state.feature_ranges.length) return "Drag a slider to request a mean feature. Unchecked features are free.";
  if (state.has_finite_latents) return "Choose one of the family’s latents.";
  return "Move through the latent space. The map shows its first two axes.";
}

function updateEditor() {
  const panel = getSelectedPanel();
  const index = state.panels.indexOf(panel);
  getElement("editor").style.setProperty("--series-color", state.colors[index]);
  setText(getElement("editor-badge"), String(index + 1));
  setText(getElement("style-note"), describeStyleControls(panel));
  setText(getElement("save"), state.is_saving ? "Measuring…" : "Save as member");
  updateTargets(panel);
  updateLatent(panel);
  updateSkill(panel);
  updateHumanSettings(panel);
  updateContexts();
}

function takeControl(waitsForMove = null) {
  sendPanelCommand("take_control", { agent_index: Number(getElement("agent").value), waits_for_move: waitsForMove });
  const { canvas, element } = panelViews.get(selectedPanelId);
  canvas.focus({ preventScroll: true });
  element.scrollIntoView({ block: "nearest" });
}

const isControllingSelectedPanel = () => state.human?.panel_id === selectedPanelId;

getElement("latent-map").addEventListener("pointerdown", dragOnLatentMap);
getElement("latent-map").addEventListener("pointermove", dragOnLatentMap);
getElement("opponent").addEventListener("change", ({ target }) => {
  sendPanelCommand("set_opponent", { name: target.value || null });
});
getElement("save-form").addEventListener("submit", (event) => {
  event.preventDefault();
  if (!state.is_saving) sendPanelCommand("save_member", { name: getElement("member-name").value });
});
getElement("take-control").addEventListener("click", () => {
  if (isControllingSelectedPanel()) sendCommand("release_control");
  else takeControl();
});
getElement("agent").addEventListener("change", () => {
  if (isControllingSelectedPanel()) takeControl(state.human.waits_for_move);
});
getElement("wait-for-move").addEventListener("change", ({ target }) => takeControl(target.checked));
