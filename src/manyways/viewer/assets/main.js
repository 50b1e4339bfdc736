// The page's state, its header and its toolbar. The server owns everything except the choice of panel to edit.

const FRAME_RATE_INTERVAL_MS = 1000;
let state = null;
let selectedPanelId = null;
let frameCount = 0;

function selectPanel(id) {
  selectedPanelId = id;
  updatePanels();
  updateEditor();
}

function showState(nextState) {
  const addedPanel = state && nextState.panels.find(({ id }) => !panelViews.has(id));
  const previousPanel = nextState.panels.find(({ id }) => id === selectedPanelId);
  const nameInput = getElement("member-name");
  if (state?.is_saving && nextState.members.length > state.members.length) nameInput.value = "";
  state = nextState;
  document.title = `${state.title} – manyways play`;
  document.querySelector("main").hidden = false;
  document.querySelector(".toolbar").disabled = false;
  setText(getElement("title"), state.title);
  setText(getElement("subtitle"), state.subtitle);
  Object.assign(getElement("training"), { hidden: !state.is_training, textContent: "· following training" });
  setText(getElement("pause"), state.is_paused ? "Play" : "Pause");
  getElement("speed").value = state.speed;
  getElement("deterministic").checked = state.is_deterministic;
  getElement("add-panel").disabled = state.panels.length >= state.max_panel_count;
  if (!state.human) releaseAllControls();
  selectPanel((addedPanel ?? previousPanel ?? state.panels[0]).id);
}

function showFrame(panels) {
  drawPanels(panels);
  frameCount += 1;
  document.body.dataset.frameCount = frameCount;
}

function showDisconnection() {
  document.querySelectorAll("fieldset").forEach((fieldset) => (fieldset.disabled = true));
  showNotice("The viewer has stopped. Run “manyways play” again, and open the new URL that it prints.", "error");
}

function startFrameRateMeter() {
  let previousCount = 0;
  let previousTime = performance.now();
  setInterval(() => {
    const rate = (1000 * (frameCount - previousCount)) / (performance.now() - previousTime);
    setText(getElement("frame-rate"), `${Math.round(rate)} fps`);
    previousCount = frameCount;
    previousTime = performance.now();
  }, FRAME_RATE_INTERVAL_MS);
}

getElement("pause").addEventListener("click", () => sendCommand("set_playback", { is_paused: !state.is_paused }));
getElement("step").addEventListener("click", () => sendCommand("step_once"));
getElement("restart").addEventListener("click", () => sendCommand("restart"));
getElement("new-episode").addEventListener("click", () => sendCommand("restart", { use_new_seed: true }));
getElement("add-panel").addEventListener("click", () => sendCommand("add_panel"));
getElement("dismiss-notice").addEventListener("click", () => (getElement("notice").hidden = true));
getElement("speed").addEventListener("change", ({ target }) => {
  sendCommand("set_playback", { speed: Number(target.value) });
});
getElement("deterministic").addEventListener("change", ({ target }) => {
  sendCommand("set_playback", { is_deterministic: target.checked });
});
listenToServer({ onState: showState, onFrame: showFrame, onClose: showDisconnection });
startFrameRateMeter();
