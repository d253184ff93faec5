// A line chart of up to the last two minutes, in SVG, drawn at the width that it is shown.
"use strict";

const HISTORY_SECONDS = 120;
const PLOT = { left: 50, top: 12, bottom: 206, height: 230 };

function figure(value) {
  return value == null ? "–" : value.toLocaleString("en", { maximumSignificantDigits: 3 });
}

function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

// The least round number of which four steps reach `largest`.
function axisStep(largest) {
  const power = 10 ** Math.floor(Math.log10(largest / 4));
  return power * [1, 2, 2.5, 5, 10].find((factor) => 4 * factor * power >= largest);
}

// `colours` maps each field of the samples to draw to a colour. A null value leaves a gap.
function drawChart(holder, samples, colours) {
  const fields = Object.keys(colours);
  const latest = samples.at(-1) ?? { seconds: 0 };
  const step = axisStep(Math.max(0, ...samples.flatMap((sample) => fields.map((name) => sample[name] ?? 0))) || 4);
  const span = [30, 60].find((seconds) => seconds >= latest.seconds - (samples[0] ?? latest).seconds) ?? HISTORY_SECONDS;
  const caption = holder.querySelector("figcaption");
  const width = caption.clientWidth;
  const right = width - 4;
  const x = (age) => right - ((right - PLOT.left) * age) / span;
  const y = (value) => PLOT.bottom - ((PLOT.bottom - PLOT.top) * value) / (4 * step);

  const chart = svg("svg", { viewBox: `0 0 ${width} ${PLOT.height}`, role: "img", "aria-label": caption.textContent });
  for (const value of [0, 1, 2, 3, 4].map((steps) => steps * step)) {
    chart.append(
      svg("line", { x1: PLOT.left, x2: right, y1: y(value), y2: y(value) }),
      svg("text", { x: PLOT.left - 6, y: y(value) + 4, "text-anchor": "end" }, figure(value)),
    );
  }
  for (const [age, anchor] of [[span, "start"], [span / 2, "middle"], [0, "end"]]) {
    chart.append(svg("text", { x: x(age), y: PLOT.height - 5, "text-anchor": anchor }, age ? `${age} s ago` : "now"));
  }

  const legend = Object.assign(document.createElement("div"), { className: "legend" });
  for (const name of fields) {
    const strokes = samples.map((sample, index) => {
      if (sample[name] == null) return "";
      const point = `${x(latest.seconds - sample.seconds).toFixed(1)} ${y(sample[name]).toFixed(1)}`;
      return samples[index - 1]?.[name] == null ? `M${point}h0` : `L${point}`;
    });
    const style = `color: var(--${colours[name]})`;
    chart.prepend(svg("path", { d: strokes.join(""), style, "data-series": name }));
    legend.append(Object.assign(document.createElement("span"), { style, textContent: `● ${name} ${figure(latest[name])}` }));
  }
  chart.prepend(...chart.querySelectorAll("line"));
  holder.replaceChildren(caption, legend, chart);
}
