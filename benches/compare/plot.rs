//! The pictures in docs/, from real purges.

use std::time::Duration;

use anyhow::Result;
use plotters::prelude::*;
use slacktide::units::milliseconds;

use crate::rig::TARGET;
use crate::trial::Trial;

const STEP: Duration = Duration::from_millis(500);

const PEER: RGBColor = RGBColor(192, 51, 43);
const OURS: RGBColor = RGBColor(11, 133, 112);
const OUR_NAME: &str = "slacktide --target 1ms";
const TIME_AXIS: &str = "seconds to delete 1M of 2M keys, under 10,000 GET/s";
const TICKS: [f64; 9] = [0.2, 0.5, 1.0, 2.0, 5.0, 10.0, 20.0, 50.0, 100.0];
const FONT: (&str, u32) = ("sans-serif", 16);

/// Total time against client p99: a point for each fixed COUNT, and slacktide's.
pub fn by_count(loops: &[(u64, Trial)], ours: &Trial) -> Result<()> {
    let point = |trial: &Trial| (trial.seconds(), milliseconds(trial.p99()));
    let points: Vec<(f64, f64)> = loops.iter().map(|(_, trial)| point(trial)).collect();
    let (right, top) = points.iter().fold((0.0, 0.0), |(x, y), it| (it.0.max(x), it.1.max(y)));
    let page = SVGBackend::new(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/counts.svg"), (820, 400))
        .into_drawing_area();
    page.fill(&WHITE)?;
    let (across, up) = (ours.seconds() / 2.0..right * 1.6, 0.1..top * 1.6);
    let target = [across.start, across.end].map(|seconds| (seconds, milliseconds(TARGET)));
    let mut chart = ChartBuilder::on(&page)
        .margin(12)
        .x_label_area_size(40)
        .y_label_area_size(56)
        .build_cartesian_2d(
            across.log_scale().with_key_points(TICKS.into()),
            up.log_scale().with_key_points(TICKS.into()),
        )?;
    let mut mesh = chart.configure_mesh();
    mesh.x_desc(TIME_AXIS).y_desc("client p99, ms").label_style(FONT);
    mesh.bold_line_style(BLACK.mix(0.08)).draw()?;
    chart.draw_series(DashedLineSeries::new(target, 5, 5, BLACK.mix(0.5).into()))?;
    chart.draw_series(LineSeries::new(points, PEER.mix(0.5)))?;
    let dot = |trial: &Trial, name: String, offset, colour: RGBColor| {
        EmptyElement::at(point(trial))
            + Circle::new((0, 0), 4, colour.filled())
            + Text::new(name, offset, FONT.into_font().color(&colour))
    };
    let counted =
        loops.iter().map(|(count, trial)| dot(trial, format!("COUNT {count}"), (8, -12), PEER));
    chart.draw_series(counted.chain([dot(ours, "slacktide".into(), (-70, -6), OURS)]))?;
    Ok(page.present()?)
}

/// Client p99 through two purges, each of which ends in a dot.
pub fn over_time(usual: &Trial, ours: &Trial) -> Result<()> {
    let trials =
        [(usual, "redis-py scan_iter and a pipeline of DEL", PEER), (ours, OUR_NAME, OURS)];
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
    let mut mesh = chart.configure_mesh();
    mesh.x_desc(TIME_AXIS).y_desc("client p99, ms").label_style(FONT);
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
        .label_font(FONT)
        .draw()?;
    Ok(page.present()?)
}
