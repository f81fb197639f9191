// SPDX-License-Identifier: GPL-2.0

// An echo server and its client, which know nothing of SDP. io.Copy uses splice and sendfile here.
//
//	go_echo server ADDRESS:PORT
//	go_echo client ADDRESS:PORT FILE COPY    connects, and sends once its standard input has ended
package main

import (
	"io"
	"net"
	"os"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func serve(address string) {
	listener := must(net.Listen("tcp", address))
	for {
		stream := must(listener.Accept())
		go func() {
			defer stream.Close()
			must(io.Copy(stream, stream))
		}()
	}
}

func call(address, from, to string) {
	stream := must(net.Dial("tcp", address)).(*net.TCPConn)
	must(io.ReadAll(os.Stdin))
	go func() {
		must(io.Copy(stream, must(os.Open(from))))
		must(0, stream.CloseWrite())
	}()
	must(io.Copy(must(os.Create(to)), stream))
}

func main() {
	if os.Args[1] == "server" {
		serve(os.Args[2])
	} else {
		call(os.Args[2], os.Args[3], os.Args[4])
	}
}
