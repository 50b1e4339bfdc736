// One playback state applies to every clip on the page, and every control shows it.
const REPLAY_DELAY_MS = 700;
const playback = { isPlaying: !matchMedia("(prefers-reduced-motion: reduce)").matches, speed: 1 };
const memberVideos = [...document.querySelectorAll("#members video")];

const clipUrls = {};
for (const [clipIndex, base64] of Object.entries(pageData.clips)) {
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  clipUrls[clipIndex] = URL.createObjectURL(new Blob([bytes], { type: "video/mp4" }));
}

// The members' clips share one timeline. A shorter one stays on its last frame until the longest one ends.
const getTimelineDuration = () => Math.max(...memberVideos.map((video) => video.duration || 0));
const getTimelinePosition = () => Math.max(...memberVideos.map((video) => video.currentTime));

function seekTimeline(time) {
  for (const video of memberVideos) video.currentTime = time;
}

function applyPlayback() {
  for (const button of document.querySelectorAll(".play")) button.textContent = playback.isPlaying ? "Pause" : "Play";
  for (const select of document.querySelectorAll(".speed")) select.value = playback.speed;
  for (const video of document.querySelectorAll("video[src]")) {
    // Loading another clip resets the rate to the default rate.
    video.defaultPlaybackRate = video.playbackRate = playback.speed;
    const hasEnded = !video.loop && video.currentTime >= video.duration;
    // pause() rejects the promise of a pending play(), which is not an error here.
    if (playback.isPlaying && !hasEnded && !video.hidden) video.play().catch(() => {});
    else video.pause();
  }
}

function updatePlayback(changes) {
  Object.assign(playback, changes);
  if (playback.isPlaying && memberVideos.every((video) => video.ended)) seekTimeline(0);
  applyPlayback();
}

for (const video of memberVideos) {
  video.src = clipUrls[video.dataset.clipIndex];
  video.onended = () => setTimeout(updatePlayback, REPLAY_DELAY_MS);
  video.ontimeupdate = () => {
    if (playback.isPlaying) getElement("time").value = getTimelinePosition() / getTimelineDuration();
  };
}
for (const button of document.querySelectorAll(".play")) {
  button.onclick = () => updatePlayback({ isPlaying: !playback.isPlaying });
}
for (const select of document.querySelectorAll(".speed")) {
  select.onchange = () => updatePlayback({ speed: Number(select.value) });
}
getElement("time")?.addEventListener("input", (event) => {
  updatePlayback({ isPlaying: false });
  seekTimeline(event.target.value * getTimelineDuration());
});
// This fires after the first load, and when the Back button restores the page.
addEventListener("pageshow", applyPlayback);
