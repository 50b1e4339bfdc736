// The WebSocket: commands go out; states, notices and frames come in.

const INFO_NOTICE_MS = 10_000;
const HEADER_LENGTH_BYTES = 4;
const socket = new WebSocket(`ws://${location.host}/socket${location.search}`);
const throttledCommands = new Map();
let noticeTimer;

function sendCommand(type, fields = {}) {
  if (socket.readyState === WebSocket.OPEN) socket.send(JSON.stringify({ type, ...fields }));
}

/** Send only the last command with this `key` in each animation frame. A drag produces more than the server needs. */
function sendThrottledCommand(key, type, fields) {
  if (!throttledCommands.size) {
    requestAnimationFrame(() => {
      throttledCommands.forEach((command) => sendCommand(...command));
      throttledCommands.clear();
    });
  }
  throttledCommands.set(key, [type, fields]);
}

function showNotice(text, level) {
  const notice = getElement("notice");
  notice.hidden = false;
  notice.className = level;
  getElement("notice-text").textContent = text;
  clearTimeout(noticeTimer);
  if (level === "info") noticeTimer = setTimeout(() => (notice.hidden = true), INFO_NOTICE_MS);
}

/** A frame is the length of a JSON header, the header, and then one JPEG of `image_bytes` bytes for each panel. */
async function decodeFrame(buffer) {
  const headerLength = new DataView(buffer).getUint32(0);
  const panels = JSON.parse(new TextDecoder().decode(new Uint8Array(buffer, HEADER_LENGTH_BYTES, headerLength)));
  let offset = HEADER_LENGTH_BYTES + headerLength;
  return Promise.all(panels.map(async (panel) => {
    const data = new Uint8Array(buffer, offset, panel.image_bytes);
    offset += panel.image_bytes;
    if (!data.length) return panel;
    return { ...panel, image: await createImageBitmap(new Blob([data], { type: "image/jpeg" })) };
  }));
}

function listenToServer({ onState, onFrame, onClose }) {
  let previousFrame = Promise.resolve();
  socket.binaryType = "arraybuffer";
  socket.addEventListener("close", onClose);
  socket.addEventListener("message", ({ data }) => {
    if (typeof data === "string") {
      const message = JSON.parse(data);
      if (message.type === "state") onState(message);
      else showNotice(message.text, message.level);
      return;
    }
    // A hidden page gets no animation frames, so it acknowledges nothing and the server stops stepping.
    previousFrame = Promise.all([decodeFrame(data), previousFrame])
      .then(([panels]) => new Promise((resolve) => requestAnimationFrame(() => resolve(panels))))
      .then(onFrame)
      .catch(reportError)
      .finally(() => sendCommand("acknowledge_frame"));
  });
}
