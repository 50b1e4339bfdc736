const pageData = JSON.parse(document.getElementById("data").textContent);
const getElement = (id) => document.getElementById(id);

function renderCharts() {
  const style = getComputedStyle(document.documentElement);
  const gridStyle = { gridcolor: style.getPropertyValue("--border-color") };
  for (const [elementId, { data, layout }] of Object.entries(pageData.figures)) {
    const themedLayout = {
      ...layout,
      font: { family: "system-ui, sans-serif", size: 14, color: style.getPropertyValue("--text-color") },
      paper_bgcolor: "transparent",
      plot_bgcolor: "transparent",
      xaxis: { ...layout.xaxis, ...gridStyle },
      yaxis: { ...layout.yaxis, ...gridStyle },
      margin: { l: 56, r: 12, t: 12, b: 52 },
      showlegend: false,
      hovermode: "closest",
      dragmode: false,
    };
    Plotly.react(elementId, data, themedLayout, { displayModeBar: false, responsive: true });
  }
}

renderCharts();
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", renderCharts);
