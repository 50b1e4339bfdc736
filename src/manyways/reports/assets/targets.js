function initTargetSlider(features) {
  const featureSelect = getElement("target-feature");
  const slider = getElement("target-step");

  function renderTarget() {
    const step = features[featureSelect.selectedIndex].steps[slider.valueAsNumber];
    slider.ariaValueText = step.target;
    getElement("target-value").textContent = step.target;
    getElement("target-latent").textContent = step.latent;
    getElement("target-predicted").textContent = step.predicted;
    getElement("target-command").textContent = step.command;
  }

  for (const { name } of features) featureSelect.add(new Option(name));
  slider.max = features[0].steps.length - 1;
  slider.value = slider.max / 2;
  featureSelect.onchange = slider.oninput = renderTarget;
  renderTarget();
}

initTargetSlider(pageData.targets);
