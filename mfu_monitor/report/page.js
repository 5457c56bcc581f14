"use strict";

const charts = [...document.querySelectorAll(".chart")];
const touch = matchMedia("(pointer: coarse)").matches;

function draw(chart) {
  const { data, layout } = JSON.parse(chart.nextElementSibling.textContent);
  layout.width = chart.clientWidth;
  if (touch) layout.dragmode = false; // a swipe scrolls the page
  if (layout.meta && layout.width < 480) {
    layout.yaxis.ticktext = layout.meta.narrow_labels;
    layout.yaxis.tickfont.size = 11;
    if (layout.xaxis.dtick) layout.xaxis.dtick *= 2;
  }
  const hidden = [...document.querySelectorAll("input[data-run]:not(:checked)")].map((box) => +box.dataset.run);
  for (const trace of data) trace.visible = !hidden.includes(trace.meta);
  return Plotly.react(chart, data, layout, { displayModeBar: false, showTips: false });
}

function drawAll() {
  return Promise.all(charts.map(draw));
}

function fit() {
  charts.filter((chart) => chart.layout.width !== chart.clientWidth).forEach(draw);
}

drawAll().then(() => {
  addEventListener("resize", fit);
  addEventListener("change", drawAll);
  matchMedia("print").addEventListener("change", fit);
  fit();
  document.body.dataset.drawn = charts.length;
});
