//! The README's picture: client p99 over time, in two real purges.

use std::time::Duration;

use anyhow::Result;
use plotters::prelude::*;
use slacktide::units::milliseconds;

use crate::rig::TARGET;
use crate::trial::Trial;

const STEP: Duration = Duration::from_millis(500);

/// Each trial gets its name in the legend, and ends in a dot.
pub fn draw(trials: [(&Trial, &str, RGBColor); 2]) -> Result<()> {
    let curve = |trial: &Trial| -> Vec<(f64, f64)> {
        let steps = trial.samples.p99_by(STEP, &trial.work.span);
        let width = trial.seconds() / steps.len() as f64;
        let levels =
            (0..).zip(steps).map(|(index, p99)| (f64::from(index) * width, milliseconds(p99)));
        levels.flat_map(|(start, p99)| [(start, p99), (start + width, p99)]).collect()
    };
    let curves = trials.map(|(trial, ..)| curve(trial));
    let (right, top) =
        curves.iter().flatten().fold((0.0, 0.0), |(x, y), point| (point.0.max(x), point.1.max(y)));
    let page = SVGBackend::new(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/purge.svg"), (820, 300))
        .into_drawing_area();
    page.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&page)
        .margin(12)
        .x_label_area_size(40)
        .y_label_area_size(48)
        .build_cartesian_2d(0.0..right * 1.02, 0.0..top * 1.45)?;
    let (mut mesh, font) = (chart.configure_mesh(), ("sans-serif", 16));
    mesh.x_desc("seconds to delete 1M of 2M keys, under 10,000 GET/s")
        .y_desc("client p99, ms")
        .label_style(font);
    mesh.y_labels(6).max_light_lines(0).bold_line_style(BLACK.mix(0.08)).draw()?;
    let target = [0.0, right].map(|seconds| (seconds, milliseconds(TARGET)));
    chart.draw_series(DashedLineSeries::new(target, 5, 5, BLACK.mix(0.5).into()))?;
    for ((trial, name, colour), curve) in trials.into_iter().zip(curves) {
        chart.draw_series(curve.last().map(|end| Circle::new(*end, 4, colour.filled())))?;
        let series = chart.draw_series(LineSeries::new(curve, colour.stroke_width(2)))?;
        series.label(format!(
            "{name}: {:.1} s, p99 {:.2} ms",
            trial.seconds(),
            milliseconds(trial.p99())
        ));
        series
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], colour.stroke_width(2)));
    }
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::UpperLeft)
        .label_font(font)
        .draw()?;
    Ok(page.present()?)
}
