// The panels: one environment instance each, with its image, return and features.

const TRACE_LENGTH = 200;
const NUMBERS_INTERVAL_MS = 200; // digits that change faster are unreadable
const panelViews = new Map(); // by panel id
let numbersTime = -Infinity;
let numbersTimer;

function createPanel({ id }) {
  const element = cloneTemplate("panel-template");
  const find = (selector) => element.querySelector(selector);
  panelViews.set(id, { element, find, canvas: find("canvas"), traces: [] });
  element.addEventListener("click", () => id !== selectedPanelId && selectPanel(id));
  find(".member").addEventListener("change", ({ target }) => {
    sendCommand("set_member", { panel_id: id, name: target.value });
    if (id !== selectedPanelId) selectPanel(id);
  });
  find(".remove-panel").addEventListener("click", (event) => {
    event.stopPropagation();
    sendCommand("remove_panel", { panel_id: id });
  });
  return element;
}

function updatePanel(element, panel, index) {
  const view = panelViews.get(panel.id);
  const { find } = view;
  const number = index + 1;
  const hasHuman = state.human?.panel_id === panel.id;
  view.panel = panel;
  element.style.setProperty("--series-color", state.colors[index]);
  element.classList.toggle("selected", panel.id === selectedPanelId);
  element.classList.toggle("has-human", hasHuman);
  element.ariaLabel = `Panel ${number}`;
  view.canvas.ariaLabel = `Live view of panel ${number}`;
  Object.assign(find(".select-panel"), {
    textContent: number,
    ariaLabel: `Edit panel ${number}`,
    ariaPressed: panel.id === selectedPanelId,
  });
  Object.assign(find(".remove-panel"), { ariaLabel: `Remove panel ${number}`, hidden: state.panels.length === 1 });

  const options = state.members.map(({ name }) => [name, name]);
  if (panel.member === null) options.unshift(["", "Unsaved"]);
  syncOptions(find(".member"), options, panel.member ?? "");
  find(".member").ariaLabel = `Member of panel ${number}`;
  setText(find(".returns th"), hasHuman ? "Your return" : "Return");
  setText(find(".results"), state.members.find(({ name }) => name === panel.member)?.description ?? "");
  syncChildren(find(".features"), panel.features, (name) => name, createFeatureRow, (row, name) => {
    const range = state.feature_ranges.find((candidate) => candidate.name === name);
    row.querySelector(".meter").hidden = !range;
    moveMarker(row.querySelector(".meter-target"), panel.targets[name], range);
  });
  updateHumanControls(find(".human-controls"), hasHuman);
}

function createFeatureRow(name) {
  const row = cloneTemplate("feature-template");
  Object.assign(row.querySelector(".name"), { textContent: name, title: name });
  return row;
}

function moveMarker(marker, value, range) {
  marker.hidden = !range || typeof value !== "number";
  if (!marker.hidden) marker.style.left = `${100 * clamp((value - range.low) / (range.high - range.low), 0, 1)}%`;
}

/** The numbers change together with an image where possible, because a separate repaint costs as much as a frame. */
function drawPanels(frames) {
  frames.forEach(drawPanel);
  clearTimeout(numbersTimer);
  if (performance.now() - numbersTime >= NUMBERS_INTERVAL_MS) showAllNumbers();
  else numbersTimer = setTimeout(showAllNumbers, NUMBERS_INTERVAL_MS);
}

function showAllNumbers() {
  numbersTime = performance.now();
  panelViews.forEach((view) => view.frame && showNumbers(view, view.frame));
}

function drawPanel(frame) {
  const view = panelViews.get(frame.id);
  if (view) {
    if (frame.image) drawImage(view, frame.image);
    else drawTraces(view, frame);
    showStatus(view, frame);
    view.frame = frame;
  }
  frame.image?.close();
}

function drawImage({ canvas, element }, image) {
  if (canvas.width !== image.width || canvas.height !== image.height) {
    canvas.width = image.width;
    canvas.height = image.height;
    element.style.setProperty("--aspect-ratio", image.width / image.height);
  }
  canvas.getContext("2d", { alpha: false }).drawImage(image, 0, 0);
}

/** Plot the latest steps of each feature, for an environment that does not render. */
function drawTraces(view, frame) {
  if (frame.step_count !== view.frame?.step_count) {
    view.traces = frame.step_count ? [...view.traces.slice(1 - TRACE_LENGTH), frame.features] : [];
  }
  const { width, height } = view.canvas;
  const context = view.canvas.getContext("2d", { alpha: false });
  const style = getComputedStyle(view.element);
  const rowHeight = height / view.panel.features.length;
  context.fillStyle = style.backgroundColor;
  context.fillRect(0, 0, width, height);
  Object.assign(context, { strokeStyle: style.getPropertyValue("--series-color"), fillStyle: style.color });
  Object.assign(context, { lineWidth: 2, font: "13px system-ui, sans-serif" });
  view.panel.features.forEach((name, row) => {
    const values = view.traces.map((features) => features[name]?.latest ?? 0);
    const low = Math.min(...values);
    const span = Math.max(...values) - low || 1;
    context.beginPath();
    values.forEach((value, time) => {
      context.lineTo((time * width) / TRACE_LENGTH, rowHeight * (row + 0.9 - (0.55 * (value - low)) / span));
    });
    context.stroke();
    context.fillText(name, 6, rowHeight * row + 14);
  });
}

function showStatus(view, frame) {
  const banner = view.find(".banner");
  let text = "";
  if (frame.is_over) text = `Final return ${formatNumber(frame.return.current)}`;
  else if (frame.is_waiting) text = state.human?.waits_for_move ? "Your move" : "Press a control to start";
  banner.toggleAttribute("hidden", !text);
  setText(banner, text);
  if (frame.legal_controls) showLegalControls(view.find(".human-controls"), frame.legal_controls);
}

function showNumbers({ find, panel }, frame) {
  const showRow = (row, { current, mean }, scale) => {
    setText(row.querySelector(".current"), formatNumber(current, scale));
    setText(row.querySelector(".mean"), formatNumber(mean, scale));
  };
  setText(find(".step-count"), `Step ${frame.step_count}`);
  setText(find(".mean-count"), frame.episode_count ? ` of ${frame.episode_count}` : "");
  showRow(find(".returns"), frame.return, 1);
  panel.features.forEach((name, index) => {
    const row = find(".features").children[index];
    const values = frame.features[name] ?? {};
    const range = state.feature_ranges.find((candidate) => candidate.name === name);
    showRow(row, values, range ? range.high - range.low : 0.1);
    moveMarker(row.querySelector(".meter-value"), values.current ?? values.mean, range);
  });
}

function updatePanels() {
  const container = getElement("panels");
  const count = state.panels.length;
  container.style.setProperty("--column-count", count === 4 ? 2 : Math.min(count, 3));
  syncChildren(container, state.panels, ({ id }) => id, createPanel, updatePanel);
  for (const [id, view] of panelViews) {
    if (!view.element.isConnected) panelViews.delete(id);
  }
}
