// The points are radio buttons, so the browser handles focus, arrow keys and taps.
const POINT_SPACING_PX = 36;
const MIN_AREA_PER_POINT = 2 * POINT_SPACING_PX ** 2;
const MAX_SEPARATION_ITERATIONS = 300;
const FIRST_FRAME_SECONDS = 0.001; // a paused video shows no frame until it seeks
const GOLDEN_ANGLE = 2.4;
const MAP_HEIGHT_RATIOS = { ball: 1, interval: 0.3, sphere: 0.55, features: 0.6 };
const COLOR_STOPS = ["#4f7fe0", "#3cc4a0", "#f2de3a"];

// Moves `positions` apart until no two are closer than POINT_SPACING_PX, within the map.
function separatePositions(positions, width, height) {
  const radius = POINT_SPACING_PX / 2;
  const clamp = (value, size) => Math.min(Math.max(value, radius), size - radius);
  let hasOverlap = true;
  for (let iteration = 0; hasOverlap && iteration < MAX_SEPARATION_ITERATIONS; iteration++) {
    hasOverlap = false;
    positions.forEach((position, index) => {
      for (const other of positions.slice(0, index)) {
        const overlap = POINT_SPACING_PX - Math.hypot(position.x - other.x, position.y - other.y);
        if (overlap < 0.5) continue;
        hasOverlap = true;
        // The offset separates points that coincide or lie on one line.
        const jitter = GOLDEN_ANGLE * index;
        const angle = Math.atan2(position.y - other.y + Math.sin(jitter), position.x - other.x + Math.cos(jitter));
        for (const [moved, sign] of [[position, 1], [other, -1]]) {
          moved.x = clamp(moved.x + (sign * Math.cos(angle) * overlap) / 2, width);
          moved.y = clamp(moved.y + (sign * Math.sin(angle) * overlap) / 2, height);
        }
      }
    });
  }
}

function interpolateColor(fraction) {
  const scaled = fraction * (COLOR_STOPS.length - 1);
  const index = Math.min(Math.floor(scaled), COLOR_STOPS.length - 2);
  return `color-mix(in oklab, ${COLOR_STOPS[index]}, ${COLOR_STOPS[index + 1]} ${(100 * (scaled - index)).toFixed(1)}%)`;
}

function initLatentMap({ kind, points, series, axisNames }) {
  const map = getElement("latent-map");
  const colorSelect = getElement("color-by");
  const axes = [0, 1];
  const getPointName = (point) => point.badge?.name ?? "Not a member";
  let selectedIndex = Math.max(points.findIndex((point) => !point.badge && point.clipIndex in clipUrls), 0);

  const markers = points.map((point, index) => {
    const marker = document.createElement("label");
    marker.className = point.badge ? "latent-point member" : "latent-point";
    const input = Object.assign(document.createElement("input"), { type: "radio", name: "latent", autocomplete: "off" });
    input.ariaLabel = `${getPointName(point)}: ${point.results}`;
    input.checked = index === selectedIndex;
    input.onchange = () => selectPoint(index);
    marker.title = getPointName(point);
    marker.append(input, Object.assign(document.createElement("span"), { textContent: point.badge?.letter ?? "" }));
    map.append(marker);
    return marker;
  });

  function layOutPoints() {
    const width = map.clientWidth;
    if (!width) return;
    const height = Math.max(MAP_HEIGHT_RATIOS[kind] * width, (MIN_AREA_PER_POINT * points.length) / width);
    const positions = points.map(({ coordinates }) => ({
      x: (width + coordinates[axes[0]] * (width - POINT_SPACING_PX)) / 2,
      y: (height - coordinates[axes[1]] * (height - POINT_SPACING_PX)) / 2,
    }));
    separatePositions(positions, width, height);
    map.style.height = `${height}px`;
    positions.forEach(({ x, y }, index) => Object.assign(markers[index].style, { left: `${x}px`, top: `${y}px` }));
    const [xName, yName] = axes.map((axis) => axisNames[axis]);
    getElement("x-axis-name").textContent = xName ? `${xName} →` : "";
    getElement("y-axis-name").textContent = yName ? `↑ ${yName}` : "";
  }

  function colorPoints() {
    const { name, values, texts } = series[colorSelect.selectedIndex];
    const measuredValues = values.filter((value) => value !== null);
    const [min, max] = [Math.min(...measuredValues), Math.max(...measuredValues)];
    values.forEach((value, index) => {
      const fraction = max > min ? (value - min) / (max - min) : 0.5;
      markers[index].style.setProperty("--point-color", value === null ? "#98a2ae" : interpolateColor(fraction));
    });
    getElement("color-min").textContent = texts[values.indexOf(min)] ?? "";
    getElement("color-max").textContent = texts[values.indexOf(max)] ?? "";
    getElement("selected-feature").textContent = colorSelect.selectedIndex ? `${name} ${texts[selectedIndex]}` : "";
  }

  function selectPoint(index) {
    selectedIndex = index;
    const point = points[index];
    getElement("selected-name").textContent = getPointName(point);
    getElement("selected-results").textContent = point.results;
    getElement("selected-hint").textContent = point.badge ? "Use it in Python:" : "Store it as a member, in Python:";
    getElement("selected-code").textContent = point.code;
    colorPoints();
    const video = getElement("selected-video");
    if (!video) return;
    video.hidden = !(point.clipIndex in clipUrls);
    getElement("selected-placeholder").hidden = !video.hidden;
    if (!video.hidden) {
      video.src = clipUrls[point.clipIndex];
      video.currentTime = FIRST_FRAME_SECONDS;
    }
    applyPlayback();
  }

  for (const { name } of series) colorSelect.add(new Option(name));
  colorSelect.onchange = colorPoints;
  [getElement("x-axis"), getElement("y-axis")].forEach((select, dimension) => {
    if (!select) return;
    for (const name of axisNames) select.add(new Option(name));
    select.selectedIndex = dimension;
    select.onchange = () => {
      axes[dimension] = select.selectedIndex;
      layOutPoints();
    };
  });
  document.querySelector(".color-scale i").style.background = `linear-gradient(to right in oklab, ${COLOR_STOPS})`;
  addEventListener("resize", layOutPoints);
  layOutPoints();
  selectPoint(selectedIndex);
}

initLatentMap(pageData.latentMap);
