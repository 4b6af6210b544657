//! Charts as SVG, through Plotters. The style sheet swaps their colours for the theme's.

use std::error::Error;
use std::io;

use coreglass_model::page::{Axis, Chart, Marks};
use coreglass_model::units::{duration, grouped, size};
use maud::{Markup, PreEscaped, html};
use plotters::prelude::*;

use super::inert;

const SIZE: (u32, u32) = (520, 300);
const INK: RGBColor = BLACK;
const GRID: RGBColor = RGBColor(0xcc, 0xcc, 0xcc);
const MARK: RGBColor = BLUE;

fn label(axis: Axis, value: f64) -> String {
    match axis {
        Axis::Count(_) if value.fract() != 0.0 => String::new(),
        Axis::Count(_) => grouped(value as u64),
        Axis::Nanoseconds(_) => duration(value as u64),
        Axis::Bytes(_) => size(value as u64),
    }
}

fn name((Axis::Count(name) | Axis::Nanoseconds(name) | Axis::Bytes(name)): Axis) -> &'static str {
    name
}

/// It holds no text of the target's.
fn svg(&Chart { axes: [across, up], ref marks, .. }: &Chart) -> Result<String, Box<dyn Error>> {
    let corners = match marks {
        Marks::Points(points) => points.clone(),
        Marks::Boxes(boxes) => boxes.iter().flat_map(|figures| figures.0).collect(),
    };
    let place = |(x, y): (u64, u64)| (x as f64, y as f64);
    let (xs, ys): (Vec<_>, Vec<_>) = corners.into_iter().map(place).unzip();
    let (left, right) =
        (xs.iter().copied().fold(f64::MAX, f64::min), xs.iter().copied().fold(0.0, f64::max));
    // Plotters never ends on a range that is too narrow for its numbers to tell apart.
    let (left, top) = (left.min(right * 0.999), ys.into_iter().fold(1.0, f64::max));
    let mut text = String::new();
    {
        let area = SVGBackend::with_string(&mut text, SIZE).into_drawing_area();
        let mut builder = ChartBuilder::on(&area);
        builder.margin(8).margin_right(30).x_label_area_size(42).y_label_area_size(84);
        let mut chart = builder.build_cartesian_2d(left..right.max(1.0), 0.0..top * 1.02)?;
        let (x_label, y_label) = (|&x: &f64| label(across, x), |&y: &f64| label(up, y));
        let mut mesh = chart.configure_mesh();
        mesh.x_labels(6).y_labels(6).max_light_lines(0).bold_line_style(GRID).axis_style(INK);
        mesh.label_style(("sans-serif", 16)).x_desc(name(across)).y_desc(name(up));
        mesh.x_label_formatter(&x_label).y_label_formatter(&y_label).draw()?;
        match marks {
            Marks::Points(points) => chart.draw_series(
                points.iter().map(|&point| Circle::new(place(point), 2, MARK.mix(0.6).filled())),
            ),
            Marks::Boxes(boxes) => chart.draw_series(boxes.iter().map(|&(corners, strength)| {
                Rectangle::new(
                    corners.map(place),
                    MARK.mix((25.0 + 75.0 * strength).round() / 100.0).filled(),
                )
            })),
        }?;
        area.present()?;
    }
    Ok(text)
}

pub fn draw(chart: &Chart) -> io::Result<Markup> {
    let svg =
        svg(chart).map_err(|error| io::Error::other(format!("cannot draw a chart: {error}")))?;
    Ok(html! {
        figure.chart {
            figcaption { h3 { (inert(&chart.title)) } p.method { (chart.method) } }
            div role="img" aria-label=(inert(&chart.title)) { (PreEscaped(svg)) }
        }
    })
}
