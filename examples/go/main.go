// Ask asks a gateway about an image, and prints the answer as it comes. See docs/clients.md.
package main

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	pb "example.com/ask/gen/mmstitch/v1"
)

const (
	// The gateway's --max-request-bytes. A larger request then fails here, before it is uploaded.
	maxRequestBytes = 256 << 20
	timeout         = 5 * time.Minute
)

// connect makes a connection. Keep one for all calls.
//
// Dial and WithInsecure work in every release of grpc-go. From 1.63 on, prefer NewClient and
// insecure.NewCredentials.
func connect() (*grpc.ClientConn, error) {
	address := os.Getenv("MMSTITCH_GATEWAY")
	if address == "" {
		address = "127.0.0.1:8001"
	}
	transport := grpc.WithInsecure()
	if authority := os.Getenv("MMSTITCH_GATEWAY_TLS_CA"); authority != "" {
		tls, err := credentials.NewClientTLSFromFile(authority, "")
		if err != nil {
			return nil, err
		}
		transport = grpc.WithTransportCredentials(tls)
	}
	limit := grpc.WithDefaultCallOptions(grpc.MaxCallSendMsgSize(maxRequestBytes))
	return grpc.Dial(address, transport, limit)
}

// generate streams the answer to standard output.
func generate(ctx context.Context, gateway pb.GatewayServiceClient, image *pb.Image, question string) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	if key := strings.TrimSpace(os.Getenv("MMSTITCH_API_KEY")); key != "" {
		ctx = metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+key)
	}
	message := &pb.Message{Role: "user", Parts: []*pb.ContentPart{
		{Part: &pb.ContentPart_ImageIndex{ImageIndex: 0}},
		{Part: &pb.ContentPart_Text{Text: question}},
	}}
	stream, err := gateway.Generate(ctx, &pb.GenerateRequest{
		Prompt:   &pb.Prompt{Form: &pb.Prompt_Chat{Chat: &pb.Chat{Messages: []*pb.Message{message}}}},
		Images:   []*pb.Image{image},
		Sampling: &pb.Sampling{MaxTokens: proto.Uint32(64), Temperature: proto.Float64(0)},
	})
	if err != nil {
		return err
	}
	for {
		// The gateway's errors arrive here, not from Generate.
		response, err := stream.Recv()
		if err == io.EOF {
			return nil
		}
		if err != nil {
			return err
		}
		switch event := response.Event.(type) {
		case *pb.GenerateResponse_Delta:
			fmt.Print(event.Delta.Text)
		case *pb.GenerateResponse_Summary:
			summary := event.Summary
			fmt.Println()
			fmt.Fprintf(os.Stderr, "%d tokens, cache: %s\n", summary.CompletionTokens, summary.Images[0].Tier)
		}
	}
}

// reason is the gateway's reason for an error, such as OVERLOADED. An error of gRPC itself has none.
func reason(err error) string {
	for _, detail := range status.Convert(err).Details() {
		if info, ok := detail.(*errdetails.ErrorInfo); ok && info.Domain == "mmstitch" {
			return info.Reason
		}
	}
	return ""
}

// ask names the image by its hash, and sends its bytes only if the cache lacks it.
func ask(ctx context.Context, gateway pb.GatewayServiceClient, data []byte, question string) error {
	hash := sha256.Sum256(data)
	err := generate(ctx, gateway, &pb.Image{Sha256: hex.EncodeToString(hash[:])}, question)
	if reason(err) != "UNKNOWN_IMAGE" {
		return err
	}
	fmt.Fprintf(os.Stderr, "uploading %d bytes\n", len(data))
	return generate(ctx, gateway, &pb.Image{Data: data}, question)
}

func describe(err error) string {
	message := status.Convert(err).Message()
	if why := reason(err); why != "" {
		return why + ": " + message
	}
	// With the reason OVERLOADED, this code means "try again". Without one, that cannot help.
	if status.Code(err) == codes.ResourceExhausted {
		return "too large: " + message
	}
	return err.Error()
}

func run(file, question string) error {
	data, err := os.ReadFile(file)
	if err != nil {
		return err
	}
	connection, err := connect()
	if err != nil {
		return err
	}
	defer connection.Close()
	return ask(context.Background(), pb.NewGatewayServiceClient(connection), data, question)
}

func main() {
	if len(os.Args) != 3 {
		fmt.Fprintln(os.Stderr, "usage: ask IMAGE QUESTION")
		os.Exit(2)
	}
	if err := run(os.Args[1], os.Args[2]); err != nil {
		fmt.Fprintln(os.Stderr, describe(err))
		os.Exit(1)
	}
}
